"""A pytest plugin that hides from the package what macOS or Windows lacks: `pytest -p not_linux`.

torch and the standard library know that they are on Linux, so they keep what they need.
"""

import builtins
import sys
import types

_MODULES = {"fcntl", "resource", "termios"}
_NAMES = {
    "os": (
        "memfd_create",
        "MFD_",
        "sched_",
        "SCHED_",
        "register_at_fork",
        "fork",
        "posix_f",
        "pread",
        "pwrite",
        "sysconf",
    ),
    "mmap": ("MAP_", "MADV_", "PROT_"),
    "select": ("poll", "epoll"),
    "signal": ("SIGKILL", "SIGBUS", "SIGCHLD", "pthread_"),
    "socket": ("AF_UNIX", "MSG_DONTWAIT", "MSG_NOSIGNAL"),
    "time": ("clock_gettime", "CLOCK_"),
}
_import = builtins.__import__


def _is_ours(scope):
    return (scope or {}).get("__name__", "").partition(".")[0] == "prefetch"


def _import_without_linux(name, globals=None, locals=None, fromlist=(), level=0):
    if level or not _is_ours(globals):
        return _import(name, globals, locals, fromlist, level)
    if name in _MODULES:
        raise ModuleNotFoundError(f"No module named {name!r}", name=name)
    module = _import(name, globals, locals, fromlist, level)
    if name not in _NAMES:
        return module
    copy = types.ModuleType(name)
    vars(copy).update({key: value for key, value in vars(module).items() if not key.startswith(_NAMES[name])})
    return copy


def _hide_proc(event, arguments):
    if event in ("open", "os.listdir", "os.scandir") and str(arguments[0]).startswith(("/proc", "/sys")):
        frame = sys._getframe(1)
        while frame.f_globals.get("__name__", "").startswith("pathlib"):
            frame = frame.f_back
        if _is_ours(frame.f_globals):
            raise FileNotFoundError(2, "No such file or directory", str(arguments[0]))


assert "prefetch" not in sys.modules, "the package was imported before its imports could be changed"
builtins.__import__ = _import_without_linux
sys.addaudithook(_hide_proc)
