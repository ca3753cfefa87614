// Threads that read files into the page cache before a dataset opens them.
//
// They never take the GIL, keep nothing that they read, and ignore every failure. Samples are
// numbered in the order in which they will be needed. What has been read for samples that are yet
// to come stays within a budget. A thread ends once it has had no work for a while, and nobody ever
// waits for one, since it may be stuck on a dead mount. More are started only while the dataset keeps
// catching up with them.
//
// They have small stacks and allocate nothing while they work. Each would otherwise take 70 MB of
// addresses, which counts under `ulimit -v`.
#pragma once

#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <map>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

namespace prefetch {

class Fetcher {
 public:
  struct File {
    std::string path;
    bool is_read;  // Otherwise only its status is asked for.
  };
  struct Counts {
    uint64_t files = 0, bytes = 0;
    double waited = 0;  // Seconds, summed over the threads.
  };

  // Of a file that is larger than `largest`, the dataset may want only a part, so just its start is read.
  Fetcher(int threads, uint64_t budget, uint64_t largest)
      : shared_(new Shared(threads, budget, std::min(largest, budget))) {}

  Fetcher(const Fetcher&) = delete;
  Fetcher& operator=(const Fetcher&) = delete;

  // A forked child has none of the threads, and may have the mutex locked, so there nothing is touched.
  ~Fetcher() {
    reach(UINT64_MAX);
    if (getpid() == owner_) shared_->let_go();
  }

  // These take the place of any files of that sample that are still waiting.
  void ask(uint64_t sample, std::vector<File> files) {
    if (getpid() != owner_) return;
    Lock lock(shared_->mutex);
    shared_->waiting.erase(sample);
    for (File& file : files) {
      shared_->waiting.emplace(sample, Job{std::move(file)});
      if (shared_->threads < shared_->usual_threads) start_thread();
      shared_->has_work.notify_one();
    }
  }

  // The dataset is about to read this sample, so it is too late for its files and those before.
  void reach(uint64_t sample) {
    if (getpid() != owner_) return;
    Shared& shared = *shared_;
    Lock lock(shared.mutex);
    shared.reached = sample;
    shared.waiting.erase(shared.waiting.begin(), shared.waiting.upper_bound(sample));
    bool is_late = false;
    for (auto job = shared.taken.begin(); job != shared.taken.end() && job->first <= sample;) {
      is_late |= job->first == sample && !job->second.is_done;
      shared.ahead_bytes -= std::exchange(job->second.bytes, 0);
      job = job->second.is_done ? shared.taken.erase(job) : std::next(job);
    }
    for (int more = 0; is_late && more < kMore && !shared.waiting.empty(); ++more) {
      if (shared.threads < kMostTimesUsual * shared.usual_threads) start_thread();
    }
    shared.has_room.notify_all();
  }

  Counts counts() const {
    if (getpid() != owner_) return {};
    Lock lock(shared_->mutex);
    return shared_->counts;
  }

 private:
  using Lock = std::unique_lock<std::mutex>;
  using Clock = std::chrono::steady_clock;
  static constexpr size_t kBlock = 128 << 10, kStack = 2 << 20;
  static constexpr int kMore = 4, kMostTimesUsual = 4;
  static constexpr std::chrono::seconds kIdle{2};

  struct Job {
    File file;
    uint64_t bytes = 0;  // Its part of the budget.
    bool is_done = false;
  };

  struct Shared {
    Shared(int usual_threads, uint64_t budget, uint64_t largest)
        : usual_threads(usual_threads), budget(budget), largest(largest) {}
    void let_go() {
      if (--holders == 0) delete this;
    }
    const int usual_threads;
    const uint64_t budget, largest;
    std::atomic<int> holders{1};
    std::mutex mutex;
    std::condition_variable has_work, has_room;
    std::multimap<uint64_t, Job> waiting, taken;  // By sample.
    std::array<size_t, 4096> recent{};            // Hashes of paths. A shard that many samples open is read once.
    uint64_t ahead_bytes = 0, reached = 0;
    int threads = 0;
    Counts counts;
  };

  // Signals are for the threads that were there before. If a limit refuses the thread, fewer will do.
  void start_thread() {
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_attr_t settings;
    pthread_attr_init(&settings);
    pthread_attr_setstacksize(&settings, kStack);
    pthread_attr_setdetachstate(&settings, PTHREAD_CREATE_DETACHED);
    pthread_t thread;
    if (pthread_create(&thread, &settings, work, shared_) == 0) {  // It starts by waiting for our lock.
      ++shared_->threads;
      ++shared_->holders;
    }
    pthread_attr_destroy(&settings);
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
  }

  static void* work(void* argument) {
    Shared& shared = *static_cast<Shared*>(argument);
    pthread_setname_np(pthread_self(), "prefetch-files");
    Lock lock(shared.mutex);
    while (shared.has_work.wait_for(lock, kIdle, [&] { return !shared.waiting.empty(); })) {
      auto job = shared.taken.insert(shared.waiting.extract(shared.waiting.begin()));
      fetch(shared, lock, job->first, job->second);
      job->second.is_done = true;
    }
    --shared.threads;
    lock.unlock();
    shared.let_go();
    return nullptr;
  }

  static void fetch(Shared& shared, Lock& lock, uint64_t sample, Job& job) {
    // Merely opening a pipe or a device can change it.
    const std::string& path = job.file.path;
    struct stat status;
    bool is_regular = false;
    unlocked(shared, lock, [&] { is_regular = stat(path.c_str(), &status) == 0 && S_ISREG(status.st_mode); });
    ++shared.counts.files;
    size_t hash = std::hash<std::string>()(path), &recent = shared.recent[hash % shared.recent.size()];
    if (!is_regular || !job.file.is_read) return;
    uint64_t size = status.st_size;
    if (size > shared.largest) size = std::min<uint64_t>(kBlock, shared.largest);
    auto is_needless = [&] { return sample <= shared.reached || recent == hash; };
    shared.has_room.wait(lock, [&] { return is_needless() || shared.ahead_bytes + size <= shared.budget; });
    if (is_needless()) return;
    recent = hash;
    job.bytes = size;
    shared.ahead_bytes += size;
    shared.counts.bytes += size;
    unlocked(shared, lock, [&] { read_start(path, size); });
  }

  // posix_fadvise would spare the copy, but many network and FUSE file systems ignore it.
  static void read_start(const std::string& path, uint64_t size) {
    int fd = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY);
    if (fd < 0) return;
    char block[kBlock];
    for (uint64_t at = 0; at < size;) {
      ssize_t got = pread(fd, block, std::min<uint64_t>(kBlock, size - at), at);  // It refuses a pipe.
      if (got <= 0) break;
      at += got;
    }
    close(fd);
  }

  // Counts the time that the work took as waiting only if the thread slept, and not if it just lost its core.
  template <typename Work>
  static void unlocked(Shared& shared, Lock& lock, Work work) {
    lock.unlock();
    long sleeps = times_slept();
    Clock::time_point started = Clock::now();
    work();
    double seconds = times_slept() == sleeps ? 0 : std::chrono::duration<double>(Clock::now() - started).count();
    lock.lock();
    shared.counts.waited += seconds;
  }

  static long times_slept() {
    rusage usage{};
    getrusage(RUSAGE_THREAD, &usage);
    return usage.ru_nvcsw;
  }

  Shared* shared_;
  pid_t owner_ = getpid();
};

}  // namespace prefetch
