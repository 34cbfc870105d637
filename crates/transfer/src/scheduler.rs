//! Runs jobs on threads. Each owner has its own lanes, so a stalled one delays no other.

#![forbid(unsafe_code)]

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use crate::janitor::IDLE;
use crate::{Error, Kind, Operation, PerProcess, Remote, Result, lock, tcp};

/// Bounds the threads, connections and chunks in flight for one owner.
const RUNNERS_PER_LANE: usize = 4;
const SWEEP_EVERY: Duration = Duration::from_millis(20);

/// A lane, by its owner's id. A drop must not queue behind the transfers that it is to end.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum LaneId {
    Transfers(u128),
    Drops(u128),
}

/// What a job knows of the operation that it serves.
pub struct Context {
    pub(crate) lane: LaneId,
    pub(crate) started: Instant,
    pub(crate) timeout: Option<Duration>,
    /// What a timeout means for the caller.
    pub(crate) on_timeout: &'static str,
}

impl Context {
    fn check_deadline(&self, now: Instant) -> Result<()> {
        match self.timeout {
            Some(timeout) if now - self.started >= timeout => {
                let seconds = timeout.as_secs_f64();
                Err(Error::new(
                    Kind::Timeout,
                    format!("Timed out after {seconds} s. {}", self.on_timeout),
                ))
            }
            _ => Ok(()),
        }
    }

    /// Fails once the deadline has passed. A job calls this every few milliseconds, which also
    /// times out the jobs that are queued behind it.
    pub fn check(&self) -> Result<()> {
        let now = Instant::now();
        scheduler().sweep(self.lane, now);
        self.check_deadline(now)
    }

    /// Calls the owner's [`crate::Service`] of that name.
    pub fn call(&self, remote: &Remote, service: &str, request: &[u8]) -> Result<Vec<u8>> {
        tcp::call(remote, service, request, self)
    }

    /// Asks the owner whether the buffer is still there.
    pub fn probe(&self, remote: &Remote) -> Result<()> {
        tcp::probe(remote, self)
    }
}

pub(crate) enum Step {
    Done,
    /// Go to the back of the lane.
    Again,
}

pub(crate) type Work = Box<dyn FnMut(&Context) -> Result<Step> + Send>;

struct Job {
    work: Work,
    context: Context,
    operation: Arc<Operation>,
}

impl Job {
    fn end(self, outcome: Result<()>) {
        drop(self.work);
        self.operation.end(outcome);
    }
}

struct Lane {
    queue: VecDeque<Job>,
    runners: usize,
    /// The jobs that its runners have in hand.
    running: usize,
    swept: Instant,
}

#[derive(Default)]
struct State {
    lanes: HashMap<LaneId, Lane>,
    /// Lanes that were promised a runner, which an idle thread is to become.
    calls: VecDeque<LaneId>,
    idle: usize,
}

#[derive(Default)]
struct Scheduler {
    state: Mutex<State>,
    called: Condvar,
}

fn scheduler() -> &'static Scheduler {
    static SCHEDULER: PerProcess<Scheduler> = PerProcess::new();
    SCHEDULER.get(Scheduler::default)
}

pub(crate) fn is_idle(owner: u128) -> bool {
    let lanes = &lock(&scheduler().state).lanes;
    let lane = lanes.get(&LaneId::Transfers(owner));
    lane.is_none_or(|lane| lane.running == 0 && lane.queue.is_empty())
}

pub(crate) fn spawn(context: Context, work: Work) -> Arc<Operation> {
    let scheduler = scheduler();
    let (id, swept) = (context.lane, context.started);
    let operation = Arc::new(Operation::default());
    let job = Job {
        work,
        context,
        operation: operation.clone(),
    };

    let mut state = lock(&scheduler.state);
    let runners = state.lanes.get(&id).map_or(0, |lane| lane.runners);
    let mut called = runners < RUNNERS_PER_LANE;
    if called && state.idle <= state.calls.len() {
        let thread = std::thread::Builder::new().name("ferrule-move".into());
        match thread.spawn(|| scheduler.serve()) {
            Ok(_) => state.idle += 1,
            Err(_) if runners > 0 => called = false,
            Err(error) => {
                drop(state);
                let message = format!("No thread could be started for the transfer: {error}.");
                job.end(Err(Error::new(Kind::Failed, message)));
                return operation;
            }
        }
    }
    let lane = state.lanes.entry(id).or_insert_with(|| Lane {
        queue: VecDeque::new(),
        runners: 0,
        running: 0,
        swept,
    });
    lane.queue.push_back(job);
    if called {
        lane.runners += 1;
        state.calls.push_back(id);
        drop(state);
        scheduler.called.notify_one();
    }
    operation
}

impl Scheduler {
    fn serve(&self) {
        loop {
            let waited = self
                .called
                .wait_timeout_while(lock(&self.state), IDLE, |state| state.calls.is_empty());
            let mut state = waited.unwrap_or_else(PoisonError::into_inner).0;
            state.idle -= 1;
            let Some(id) = state.calls.pop_front() else {
                return;
            };
            drop(state);
            let mut again = None;
            while let Some(mut job) = self.next_job(id, again.take()) {
                let step = job.context.check_deadline(Instant::now());
                let step = step.and_then(|()| Error::catch(|| (job.work)(&job.context)));
                // Before the caller is woken. If it found the lane busy, its next small transfer
                // would come to a runner too, and so would every one after that.
                if let Some(lane) = lock(&self.state).lanes.get_mut(&id) {
                    lane.running -= 1;
                }
                match step {
                    Ok(Step::Again) => again = Some(job),
                    outcome => job.end(outcome.map(drop)),
                }
            }
        }
    }

    /// With no job left, the thread leaves the lane and counts as idle.
    fn next_job(&self, id: LaneId, again: Option<Job>) -> Option<Job> {
        let mut state = lock(&self.state);
        let lane = state
            .lanes
            .get_mut(&id)
            .expect("a lane outlives its runners");
        lane.queue.extend(again);
        let job = lane.queue.pop_front();
        lane.running += usize::from(job.is_some());
        if job.is_none() {
            lane.runners -= 1;
            if lane.runners == 0 {
                state.lanes.remove(&id);
            }
            state.idle += 1;
        }
        job
    }

    fn sweep(&self, id: LaneId, now: Instant) {
        let mut state = lock(&self.state);
        let Some(lane) = state.lanes.get_mut(&id) else {
            return;
        };
        if lane.queue.is_empty() || now - lane.swept < SWEEP_EVERY {
            return;
        }
        lane.swept = now;
        let expired: VecDeque<Job>;
        (lane.queue, expired) = lane
            .queue
            .drain(..)
            .partition(|job| job.context.check_deadline(now).is_ok());
        drop(state);
        for job in expired {
            let outcome = job.context.check_deadline(now);
            job.end(outcome);
        }
    }
}
