//! Runs jobs on threads. Each owner has its own lanes, so a stalled one delays no other.

#![forbid(unsafe_code)]

use std::any::TypeId;
use std::collections::{HashMap, VecDeque};
use std::net::SocketAddr;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use crate::reaper::IDLE;
use crate::{Error, Kind, Operation, PerProcess, Result, lock};

/// Bounds the threads, connections and chunks in flight for one owner.
const RUNNERS_PER_LANE: usize = 4;
const SWEEP_EVERY: Duration = Duration::from_millis(20);

/// A lane, by its owner's id. A drop must not queue behind the transfers that it is to end.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum LaneId {
    Transfers(u128),
    Drops(u128),
}

/// How a job reaches its owner. An owner that is lost on one route may still answer on another.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Route {
    pub address: SocketAddr,
    /// The type of its transport. A drop has none.
    pub transport: Option<TypeId>,
}

/// What a job knows of the operation that it serves.
pub struct Context {
    lane: LaneId,
    started: Instant,
    timeout: Option<Duration>,
    /// What a timeout means for the caller.
    on_timeout: &'static str,
}

impl Context {
    pub(crate) fn new(lane: LaneId, timeout: Option<Duration>, on_timeout: &'static str) -> Self {
        Self {
            lane,
            started: Instant::now(),
            timeout,
            on_timeout,
        }
    }

    pub(crate) fn elapsed(&self) -> Duration {
        self.started.elapsed()
    }

    /// The time until the deadline, if there is one.
    pub fn time_left(&self) -> Option<Duration> {
        self.timeout
            .map(|timeout| timeout.saturating_sub(self.elapsed()))
    }

    /// For a part of the job that is to time out after `limit`, or with the job if that is sooner.
    pub fn within(&self, limit: Duration) -> Self {
        let timeout = self.time_left().map_or(limit, |left| left.min(limit));
        Self::new(self.lane, Some(timeout), self.on_timeout)
    }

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
    route: Route,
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
    /// How many jobs its runners are executing.
    running: usize,
    swept: Instant,
    /// When the owner was last found lost on each route.
    lost: HashMap<Route, Instant>,
}

impl Lane {
    /// A step that `began` then has lost the owner. Takes the jobs queued for its route, each of
    /// which would otherwise wait out the same silence, a few at a time.
    fn take_stranded(&mut self, route: Route, began: Instant) -> VecDeque<Job> {
        // It ran beside the step that found the loss. What was queued since then tries afresh.
        if self.lost.get(&route).is_some_and(|&found| began < found) {
            return VecDeque::new();
        }
        self.lost.insert(route, Instant::now());
        let stranded;
        (stranded, self.queue) = self.queue.drain(..).partition(|job| job.route == route);
        stranded
    }
}

#[derive(Default)]
struct State {
    lanes: HashMap<LaneId, Lane>,
    /// Lanes that are waiting for an idle thread to become their runner.
    unserved: VecDeque<LaneId>,
    idle: usize,
}

#[derive(Default)]
struct Scheduler {
    state: Mutex<State>,
    assigned: Condvar,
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

pub(crate) fn spawn(context: Context, route: Route, work: Work) -> Arc<Operation> {
    let scheduler = scheduler();
    let (id, swept) = (context.lane, context.started);
    let operation = Arc::new(Operation::default());
    let job = Job {
        work,
        context,
        route,
        operation: operation.clone(),
    };

    let mut state = lock(&scheduler.state);
    let runners = state.lanes.get(&id).map_or(0, |lane| lane.runners);
    let mut assigned = runners < RUNNERS_PER_LANE;
    if assigned && state.idle <= state.unserved.len() {
        let thread = std::thread::Builder::new().name("ferrule-move".into());
        match thread.spawn(|| scheduler.serve()) {
            Ok(_) => state.idle += 1,
            Err(_) if runners > 0 => assigned = false,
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
        lost: HashMap::new(),
    });
    lane.queue.push_back(job);
    if assigned {
        lane.runners += 1;
        state.unserved.push_back(id);
        drop(state);
        scheduler.assigned.notify_one();
    }
    operation
}

impl Scheduler {
    fn serve(&self) {
        loop {
            let waited = self
                .assigned
                .wait_timeout_while(lock(&self.state), IDLE, |state| state.unserved.is_empty());
            let mut state = waited.unwrap_or_else(PoisonError::into_inner).0;
            state.idle -= 1;
            let Some(id) = state.unserved.pop_front() else {
                return;
            };
            drop(state);
            let mut again = None;
            while let Some(mut job) = self.next_job(id, again.take()) {
                let began = Instant::now();
                let step = job.context.check_deadline(began);
                let step = step.and_then(|()| Error::catch(|| (job.work)(&job.context)));
                let lost = step.as_ref().err().filter(|it| it.kind == Kind::OwnerLost);
                let mut stranded = VecDeque::new();
                // Count the job as ended before its caller wakes. Otherwise the caller's next small
                // transfer would find the lane busy, and lose the fast path on its own thread.
                if let Some(lane) = lock(&self.state).lanes.get_mut(&id) {
                    lane.running -= 1;
                    if lost.is_some() {
                        stranded = lane.take_stranded(job.route, began);
                    }
                }
                if let Some(error) = lost {
                    for job in stranded {
                        job.end(Err(error.clone()));
                    }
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
