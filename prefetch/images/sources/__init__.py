"""Where pixels come from: memory, a window of a JPEG, a scan for the GPU, or the cache. Each is an ImageSource."""
