//! Sharing one transfer among routes, and carrying on when some fail.
//!
//! A transfer runs in rounds. In each, a thread for each route takes shares of the bytes until none
//! is left, so a faster port takes more. A route that fails gives its unfinished shares back, for
//! the other threads or the next round. Moving a share twice does no harm.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use ferrule_transfer::chunks::{Chunker, Piece};
use ferrule_transfer::{Context, Error, Item, Kind, Remote, Result, lock};

use crate::choose::Ranked;
use crate::nic::Nic;
use crate::peer::{Carried, Peer, Setback, ask};
use crate::pipeline::{self, MOST_PINNED, Pipeline, Stop, WINDOW};
use crate::reader::Buffer;
use crate::routes::{Route, Wanted};
use crate::wire::{Port, SetupRequest};
use crate::{Fabric, unavailable};

/// A further route is worth its thread for this many bytes.
const BYTES_PER_ROUTE: usize = 4 << 20;
const SMALLEST_SHARE: usize = 1 << 20;
/// How often one transfer tries a route that times out or breaks.
const TRIES: u32 = 3;
/// The longest search for a route that works. Half the time left is the limit if that is less,
/// so that tcp still has the rest.
const LONGEST_SEARCH: Duration = Duration::from_secs(20);
/// How long a stalled route waits for the owner's word on its port.
const STATUS_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq)]
pub enum Task {
    Move,
    /// Moves nothing, but fails if a buffer is gone.
    Confirm,
}

type Share = Vec<Piece>;

#[derive(Default)]
struct Shares {
    chunker: Chunker,
    given_back: Vec<Share>,
    /// Set by a fatal error, after which no share is handed out.
    stopped: bool,
}

/// Items that go one way, between one place at each end.
pub struct Leg<'a> {
    fabric: &'static Fabric,
    peer: &'a Peer,
    items: &'a [Item],
    /// One for each item.
    buffers: &'a [Arc<Buffer>],
    task: Task,
    context: &'a Context,
    ranking: Arc<[Ranked]>,
    bytes: usize,
    shares: Mutex<Shares>,
}

/// How a route fared in one round.
struct Outcome {
    connected: bool,
    result: std::result::Result<(), Setback>,
}

impl<'a> Leg<'a> {
    pub fn new(
        fabric: &'static Fabric,
        peer: &'a Peer,
        items: &'a [Item],
        buffers: &'a [Arc<Buffer>],
        task: Task,
        context: &'a Context,
    ) -> Self {
        let lengths = items.iter().filter(|_| task == Task::Move).map(Item::len);
        Self {
            ranking: fabric.ranking(items[0].local()),
            bytes: lengths.fold(0, usize::saturating_add),
            shares: Mutex::default(),
            fabric,
            peer,
            items,
            buffers,
            task,
            context,
        }
    }

    fn remote(&self) -> &Remote {
        self.items[0].remote()
    }

    pub fn run(&self) -> Result<()> {
        let offer = &self.buffers[0].offer;
        let own: Vec<_> = self
            .ranking
            .iter()
            .map(|port| self.fabric.describe(port))
            .collect();
        let most = self.most_routes();
        let mut wanted = Wanted {
            own: &own,
            owner: &offer.ports,
            granted: offer.grant.port,
            width: (self.bytes / BYTES_PER_ROUTE).min(most).max(1),
        };
        let mut tries: HashMap<Route, u32> = HashMap::new();
        // The best route that failed, with its latest error.
        let mut reason: Option<(Route, Error)> = None;
        let mut search_ends = self.search_deadline();
        self.peer.fence(self.remote(), self.context)?;
        loop {
            let tries_of =
                |route| Some(tries.get(&route).copied().unwrap_or(0)).filter(|n| *n < TRIES);
            let routes = self
                .peer
                .state()
                .health
                .plan(&wanted, tries_of, Instant::now());
            if routes.is_empty() || reason.is_some() && Instant::now() > search_ends {
                return Err(
                    reason.map_or_else(|| no_common_link(&offer.ports[0]), |(_, error)| error)
                );
            }
            let (outcomes, mut failed) = (self.round(&routes), false);
            if outcomes.iter().any(|outcome| outcome.connected) {
                search_ends = self.search_deadline();
            }
            for (&route, outcome) in routes.iter().zip(outcomes) {
                let (error, cost) = match outcome.result {
                    Ok(()) => continue,
                    Err(Setback::Fatal(error)) => return Err(error),
                    Err(Setback::Lasting(error)) => (error, TRIES),
                    Err(Setback::Passing(error)) => (error, 1),
                };
                failed = true;
                *tries.entry(route).or_default() += cost;
                if reason.as_ref().is_none_or(|(first, _)| *first == route) {
                    reason = Some((route, error));
                }
            }
            if !failed {
                return Ok(());
            }
            self.peer.fence(self.remote(), self.context)?;
            match self.take(WINDOW) {
                Some(share) => self.give_back([share]),
                None => return Ok(()),
            }
            // Routes that lead nowhere take seconds to show it, so the rest are tried together.
            wanted.width = most;
        }
    }

    /// Each route registers memory at both ends, which their memlock limits must have room for.
    fn most_routes(&self) -> usize {
        if !self.buffers.iter().all(|buffer| buffer.offer.may_stripe) {
            return 1;
        }
        let room = self
            .fabric
            .memlock
            .map_or(usize::MAX, |limit| limit as usize / MOST_PINNED);
        room.clamp(1, self.fabric.options.max_ports.max(1))
    }

    fn search_deadline(&self) -> Instant {
        let left = self.context.time_left();
        Instant::now() + left.map_or(LONGEST_SEARCH, |left| LONGEST_SEARCH.min(left / 2))
    }

    fn round(&self, routes: &[Route]) -> Vec<Outcome> {
        if let [route] = routes {
            return vec![self.use_route(*route, WINDOW)];
        }
        let share = (self.bytes / (4 * routes.len())).clamp(SMALLEST_SHARE, WINDOW);
        std::thread::scope(|scope| {
            let start = |&route: &Route| {
                let thread = std::thread::Builder::new().name("ferrule-stripe".into());
                thread.spawn_scoped(scope, move || self.use_route(route, share))
            };
            let threads: Vec<_> = routes[1..].iter().map(start).collect();
            let mut outcomes = vec![self.use_route(routes[0], share)];
            outcomes.extend(
                threads
                    .into_iter()
                    .zip(&routes[1..])
                    .map(|(thread, route)| match thread {
                        Ok(thread) => thread
                            .join()
                            .unwrap_or_else(|panic| std::panic::resume_unwind(panic)),
                        Err(_) => self.use_route(*route, share),
                    }),
            );
            outcomes
        })
    }

    fn take(&self, size: usize) -> Option<Share> {
        let shares = &mut *lock(&self.shares);
        let size = if self.task == Task::Move {
            size
        } else {
            usize::MAX
        };
        match shares.stopped {
            true => None,
            false => shares
                .given_back
                .pop()
                .or_else(|| shares.chunker.next(self.items, size)),
        }
    }

    fn give_back(&self, unfinished: impl IntoIterator<Item = Share>) {
        lock(&self.shares).given_back.extend(unfinished);
    }

    /// Moves shares of `size` bytes over `route` until none is left, and records how it went.
    fn use_route(&self, route: Route, size: usize) -> Outcome {
        let nic = &self.fabric.nics[route.own];
        let idle = self.peer.take_idle(route);
        let is_new = idle.is_none();
        let mut connection = match idle.map_or_else(
            || self.peer.connect(nic, route, self.remote(), self.context),
            Ok,
        ) {
            Ok(connection) => connection,
            Err(setback) => {
                return self.record(
                    route,
                    0,
                    true,
                    Outcome {
                        connected: false,
                        result: Err(setback),
                    },
                );
            }
        };
        let on_stall = |_| self.check_route(nic, route);
        let mut flight = Flight::default();
        let moved = connection
            .pipeline(nic, self.context, &on_stall)
            .and_then(|mut pipeline| {
                self.feed(&mut pipeline, route, size, &mut flight)?;
                pipeline.finish()
            });
        // An idle connection can have died unseen, which says nothing about its route.
        let blame = is_new && matches!(moved, Err(Stop::Broken(_)));
        let result = match moved {
            Ok(()) => {
                self.peer.put_back(connection);
                Ok(())
            }
            Err(stop) => {
                self.peer.retire(connection);
                self.give_back(flight.shares.drain(..).map(|(share, _)| share));
                Err(self.explain(nic, route, stop))
            }
        };
        self.record(
            route,
            flight.bytes.min(self.bytes as u64),
            blame,
            Outcome {
                connected: true,
                result,
            },
        )
    }

    /// Keeps two shares in flight: one is registered or copied while the other moves.
    fn feed(
        &self,
        pipeline: &mut Pipeline<'_, 'a>,
        route: Route,
        size: usize,
        flight: &mut Flight,
    ) -> pipeline::Result<()> {
        let is_direct = |port: &Ranked| {
            port.port == route.own && self.fabric.may_reach(port, self.items[0].local())
        };
        if !self.ranking.iter().any(is_direct) {
            pipeline.stage_everything();
        }
        while let Some(share) = self.take(size) {
            let added = self.add(pipeline, route, &share);
            flight.shares.push_back((share, pipeline.mark()));
            added?;
            flight.settle(pipeline, 1)?;
        }
        flight.settle(pipeline, 0)
    }

    fn add(
        &self,
        pipeline: &mut Pipeline<'_, 'a>,
        route: Route,
        share: &[Piece],
    ) -> pipeline::Result<()> {
        let items = self.items;
        let key = |piece: &Piece| items[piece.item].remote().key;
        for pieces in share.chunk_by(|a, b| key(a) == key(b)) {
            let first = pieces[0].item;
            let grant =
                self.buffers[first].grant(route.owner, items[first].remote(), self.context)?;
            if self.task == Task::Confirm {
                pipeline.touch(&grant, 0)?;
                continue;
            }
            for piece in pieces {
                pipeline.add(&items[piece.item], &grant, piece.start, piece.len)?;
            }
            // A write completes when the peer's NIC has it, which is before its memory does
            // (invariant 2).
            let written = |piece: &&Piece| items[piece.item].is_write() && piece.len > 0;
            if let Some(piece) = pieces.iter().rfind(written) {
                pipeline.touch(&grant, items[piece.item].remote_layout().offset())?;
            }
        }
        Ok(())
    }

    /// Finds a dead owner, or a port that is down, long before the NIC would give up. The only
    /// route is left to the NIC, since its link may come back.
    fn check_route(&self, nic: &Nic, route: Route) -> pipeline::Result<()> {
        let has_spare = self.ranking.len() > 1 || self.buffers[0].offer.ports.len() > 1;
        let down = |whose| {
            Err(Stop::Broken(io::Error::other(format!(
                "{whose} port is down"
            ))))
        };
        if has_spare && !nic.is_up() {
            return down("this");
        }
        let request = SetupRequest::IsUp { port: route.owner };
        match ask(
            self.remote(),
            &request,
            &self.context.within(STATUS_TIMEOUT),
        ) {
            Ok(reply) if has_spare && reply == [0] => down("the owner's"),
            // The owner's NIC works on while its process is stopped or busy.
            Err(error) if error.kind != Kind::Timeout => Err(error.into()),
            _ => Ok(()),
        }
    }

    /// The NIC says only that a request failed. The owner can tell a drop or its own death.
    fn explain(&self, nic: &Nic, route: Route, stop: Stop) -> Setback {
        let cause = match stop {
            Stop::Other(error) => return error.into(),
            Stop::Broken(cause) => cause,
        };
        self.peer.retire_idle(route);
        let mut pairs: Vec<_> = self.buffers.iter().zip(self.items).collect();
        pairs.dedup_by_key(|(_, item)| item.remote().key);
        if let Err(error) = pairs
            .iter()
            .try_for_each(|(buffer, item)| buffer.probe(item.remote(), self.context))
        {
            return Setback::Fatal(error);
        }
        let message = format!(
            "The transfer failed on {} port {}: {cause}. The owner is alive and has the buffer, so \
             check the fabric, or set FERRULE_BUFFER_BACKEND=tcp.",
            nic.name, nic.number
        );
        Setback::Passing(Error::new(Kind::Failed, message))
    }

    /// With `blame`, a setback makes later transfers avoid the route.
    fn record(&self, route: Route, bytes: u64, blame: bool, outcome: Outcome) -> Outcome {
        let problem = match &outcome.result {
            Ok(()) => None,
            Err(Setback::Passing(error) | Setback::Lasting(error)) => Some(error.message.clone()),
            Err(Setback::Fatal(_)) => {
                lock(&self.shares).stopped = true;
                return outcome;
            }
        };
        let mut state = self.peer.state();
        if problem.is_none() {
            state.health.worked(route);
            state.last_port = Some(route.owner);
        } else if blame {
            state
                .health
                .failed(route, self.fabric.options.retry_after, Instant::now());
        }
        let mut ports = self.buffers[0].offer.ports.iter();
        let owner = *ports
            .find(|port| port.index == route.owner)
            .expect("routes use offered ports");
        let carried = state.carried.entry(route).or_insert(Carried {
            owner,
            bytes: 0,
            problem: None,
        });
        (carried.bytes, carried.problem) = (carried.bytes + bytes, problem);
        outcome
    }
}

/// The shares that one route has taken and not finished, each with its pipeline's mark.
#[derive(Default)]
struct Flight {
    shares: VecDeque<(Share, u64)>,
    /// Of those that it has finished.
    bytes: u64,
}

impl Flight {
    /// Waits until at most `keep` shares are unfinished.
    fn settle(&mut self, pipeline: &mut Pipeline<'_, '_>, keep: usize) -> pipeline::Result<()> {
        while self.shares.len() > keep {
            let (share, mark) = &self.shares[0];
            pipeline.wait_for(*mark)?;
            self.bytes += share.iter().map(|piece| piece.len as u64).sum::<u64>();
            self.shares.pop_front();
        }
        Ok(())
    }
}

fn no_common_link(owners: &Port) -> Error {
    let layer = if owners.ethernet {
        "RoCE"
    } else {
        "InfiniBand"
    };
    unavailable(format!(
        "the owner uses {layer}, and this host has no such port; choose the ports with \
         FERRULE_RDMA_DEVICES"
    ))
}
