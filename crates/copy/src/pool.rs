//! A small pool of threads that starts on first use, and starts anew in a forked child.

use std::any::Any;
use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use ferrule_process::{PerProcess, lock};

/// A few cores saturate a socket's memory bandwidth; more only take CPU from the job.
const DEFAULT_THREAD_LIMIT: usize = 8;
/// How long a caller that has run out of tasks waits for its helpers before it sleeps.
const SPIN: Duration = Duration::from_micros(30);

static THREADS: AtomicUsize = AtomicUsize::new(0);
static POOL: PerProcess<Pool> = PerProcess::new();

/// How many threads share one job, the caller included.
pub fn threads() -> usize {
    match THREADS.load(Ordering::Relaxed) {
        0 => {
            let cores = thread::available_parallelism().map_or(1, usize::from);
            let count = cores.min(DEFAULT_THREAD_LIMIT);
            THREADS.store(count, Ordering::Relaxed);
            count
        }
        count => count,
    }
}

/// Sets [`threads`]. Zero restores the default.
pub fn set_threads(count: usize) {
    THREADS.store(count, Ordering::Relaxed);
}

/// Calls `work(0)` to `work(count - 1)`, each once, and returns when all have ended.
///
/// The caller works too, so a job never waits for a pool thread that has not been scheduled.
/// A panic in `work` resumes in the caller.
pub fn parallel_for(count: usize, work: impl Fn(usize) + Sync) {
    let helpers = if count > 1 {
        threads().min(count) - 1
    } else {
        0
    };
    if helpers == 0 {
        return (0..count).for_each(work);
    }
    let work: &Work<'_> = &work;
    let job = Arc::new(Job {
        // SAFETY: only the lifetime changes. `Job::help` follows the pointer only while a task is
        // unfinished, and this function does not return before every task has finished.
        work: unsafe { std::mem::transmute::<*const Work<'_>, *const Work<'static>>(work) },
        count,
        next: AtomicUsize::new(0),
        progress: Mutex::default(),
        finished: Condvar::new(),
        ended: AtomicBool::new(false),
    });
    POOL.get(Pool::default).offer(&job, helpers);
    job.help();
    // The helpers are in their last tasks, which may end sooner than a sleeping thread wakes.
    let helped = Instant::now();
    while !job.ended.load(Ordering::Relaxed) && helped.elapsed() < SPIN {
        std::hint::spin_loop();
    }
    let mut progress = lock(&job.progress);
    while progress.done < count {
        progress = job
            .finished
            .wait(progress)
            .unwrap_or_else(PoisonError::into_inner);
    }
    if let Some(panic) = progress.panic.take() {
        resume_unwind(panic);
    }
}

type Work<'a> = dyn Fn(usize) + Sync + 'a;

struct Job {
    work: *const Work<'static>,
    count: usize,
    next: AtomicUsize,
    progress: Mutex<Progress>,
    finished: Condvar,
    /// A hint that `progress` is complete, for a caller that spins.
    ended: AtomicBool,
}

#[derive(Default)]
struct Progress {
    done: usize,
    panic: Option<Box<dyn Any + Send>>,
}

// SAFETY: `work` points to a `Sync` closure, and every other field is `Send`.
unsafe impl Send for Job {}
// SAFETY: `work` points to a `Sync` closure, and every other field is `Sync`.
unsafe impl Sync for Job {}

impl Job {
    fn help(&self) {
        let (mut done, mut panic) = (0, None);
        loop {
            let index = self.next.fetch_add(1, Ordering::Relaxed);
            if index >= self.count {
                break;
            }
            // SAFETY: task `index` is unfinished, so `parallel_for` still holds the closure.
            let work = unsafe { &*self.work };
            panic = panic.or(catch_unwind(AssertUnwindSafe(|| work(index))).err());
            done += 1;
        }
        let mut progress = lock(&self.progress);
        progress.done += done;
        progress.panic = progress.panic.take().or(panic);
        if progress.done == self.count {
            drop(progress);
            self.ended.store(true, Ordering::Relaxed);
            self.finished.notify_one();
        }
    }
}

#[derive(Default)]
struct Pool {
    state: Mutex<State>,
    offered: Condvar,
}

#[derive(Default)]
struct State {
    offers: VecDeque<Arc<Job>>,
    workers: usize,
}

impl Pool {
    fn offer(&'static self, job: &Arc<Job>, helpers: usize) {
        let mut state = lock(&self.state);
        while state.workers < helpers {
            let builder = thread::Builder::new().name("ferrule-copy".into());
            if builder.spawn(|| self.serve()).is_err() {
                break; // At the limit of threads the job still ends: the caller does it all.
            }
            state.workers += 1;
        }
        for _ in 0..helpers.min(state.workers) {
            state.offers.push_back(Arc::clone(job));
            self.offered.notify_one();
        }
    }

    fn serve(&self) {
        let mut state = lock(&self.state);
        loop {
            state = match state.offers.pop_front() {
                Some(job) => {
                    drop(state);
                    job.help();
                    lock(&self.state)
                }
                None => self
                    .offered
                    .wait(state)
                    .unwrap_or_else(PoisonError::into_inner),
            };
        }
    }
}
