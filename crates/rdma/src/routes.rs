//! Pairing this process's ports with an owner's, and remembering how each pair has fared.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::net::Ipv6Addr;
use std::time::{Duration, Instant};

use crate::wire::Port;

/// A route that keeps failing is avoided for twice as long each time, up to this many times.
const MOST_DOUBLINGS: u32 = 5;

/// The indices of this process's port and of the owner's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Route {
    pub own: usize,
    pub owner: usize,
}

#[derive(Clone, Copy)]
enum State {
    Works,
    Failed { times: u32, avoid_until: Instant },
}

/// What has happened on the routes to one owner.
#[derive(Default)]
pub struct Health(HashMap<Route, State>);

/// What one transfer asks of its routes.
pub struct Wanted<'a> {
    /// Each end's ports, best first.
    pub own: &'a [Port],
    pub owner: &'a [Port],
    /// The owner's port for which the buffer is registered already.
    pub granted: usize,
    /// The most routes to use at once.
    pub width: usize,
}

impl Health {
    pub fn worked(&mut self, route: Route) {
        self.0.insert(route, State::Works);
    }

    /// Failures while it is being avoided anyway count as one.
    pub fn failed(&mut self, route: Route, retry_after: Duration, now: Instant) {
        let times = match self.0.get(&route) {
            Some(State::Failed { avoid_until, .. }) if now < *avoid_until => return,
            Some(State::Failed { times, .. }) => times + 1,
            _ => 0,
        };
        let avoid_until = now + retry_after * (1 << times.min(MOST_DOUBLINGS));
        self.0.insert(route, State::Failed { times, avoid_until });
    }

    /// The routes to use next, which share no port. `tries` gives how often this transfer has
    /// failed on a route, or `None` if it must not try that one again.
    ///
    /// They all come from the best class that has any: a slow spare port would only delay the
    /// fast ones.
    pub fn plan(
        &self,
        wanted: &Wanted<'_>,
        tries: impl Fn(Route) -> Option<u32>,
        now: Instant,
    ) -> Vec<Route> {
        let is_avoided = |state: &State| matches!(state, State::Failed { avoid_until, .. } if now < *avoid_until);
        let avoided = self.0.iter().filter(|(_, state)| is_avoided(state));
        let avoided: Vec<_> = avoided.map(|(route, _)| *route).collect();
        let mut candidates = Vec::new();
        for (own_rank, own) in wanted.own.iter().enumerate() {
            for (owner_rank, owner) in wanted.owner.iter().enumerate() {
                let route = Route {
                    own: own.index,
                    owner: owner.index,
                };
                let Some(tries) = tries(route).filter(|_| own.ethernet == owner.ethernet) else {
                    continue;
                };
                let works = matches!(self.0.get(&route), Some(State::Works));
                // Either port of a failed route may be the one that leads nowhere.
                let suspect = !works
                    && avoided
                        .iter()
                        .any(|it| it.own == route.own || it.owner == route.owner);
                let class = (
                    tries,
                    avoided.contains(&route),
                    suspect,
                    own.tier.saturating_add(owner.tier),
                );
                // Clusters wire ports of the same number to the same switch.
                let crosses_rails = wanted.width > 1 && route.own != route.owner;
                let order = (
                    !works,
                    Reverse(shared_network_bytes(own, owner)),
                    route.owner != wanted.granted,
                    crosses_rails,
                    owner_rank,
                    own_rank,
                );
                candidates.push((class, order, route));
            }
        }
        candidates.sort_unstable();
        let mut routes: Vec<Route> = Vec::new();
        for (_, _, route) in candidates
            .iter()
            .take_while(|(class, ..)| *class == candidates[0].0)
        {
            let is_free = routes
                .iter()
                .all(|it| it.own != route.own && it.owner != route.owner);
            if is_free && routes.len() < wanted.width {
                routes.push(*route);
            }
        }
        routes
    }
}

/// How many leading bytes two addresses share, leaving out those that name the host. The more,
/// the likelier that they are on one network.
fn shared_network_bytes(a: &Port, b: &Port) -> usize {
    let network = match Ipv6Addr::from(a.gid).to_ipv4_mapped() {
        Some(_) => 12..15,
        None => 0..8,
    };
    network.take_while(|&at| a.gid[at] == b.gid[at]).count()
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use super::*;

    const RETRY: Duration = Duration::from_secs(30);

    /// Each port has a tier, and an IPv4 network unless it is InfiniBand's.
    fn ports(table: &[(u32, Option<u8>)]) -> Vec<Port> {
        let port = |(index, &(tier, network)): (usize, &(u32, Option<u8>))| Port {
            index,
            tier,
            ethernet: network.is_some(),
            gigabits: 400,
            gid: network.map_or([0; 16], |n| {
                Ipv4Addr::new(10, 0, n, 1).to_ipv6_mapped().octets()
            }),
        };
        table.iter().enumerate().map(port).collect()
    }

    fn plan(
        health: &Health,
        own: &[Port],
        owner: &[Port],
        width: usize,
        now: Instant,
    ) -> Vec<(usize, usize)> {
        let wanted = Wanted {
            own,
            owner,
            granted: 0,
            width,
        };
        let routes = health.plan(&wanted, |_| Some(0), now);
        routes
            .iter()
            .map(|route| (route.own, route.owner))
            .collect()
    }

    #[test]
    fn ports_pair_up_by_network_and_a_spare_stays_idle() {
        let own = ports(&[(0, Some(1)), (0, Some(2)), (1, Some(3))]);
        let owner = ports(&[(0, Some(2)), (0, Some(1)), (1, Some(3))]);
        let (health, now) = (Health::default(), Instant::now());
        assert_eq!(plan(&health, &own, &owner, 8, now), [(1, 0), (0, 1)]);
        assert_eq!(plan(&health, &own, &owner, 1, now), [(1, 0)]);
    }

    #[test]
    fn after_one_round_on_ports_that_lead_nowhere_the_next_tier_is_used() {
        let both = ports(&[(0, None), (0, None), (1, Some(1)), (1, Some(2))]);
        let (mut health, now) = (Health::default(), Instant::now());
        for (own, owner) in plan(&health, &both, &both, 8, now) {
            health.failed(Route { own, owner }, RETRY, now);
        }
        assert_eq!(plan(&health, &both, &both, 8, now), [(2, 2), (3, 3)]);
    }

    #[test]
    fn a_failed_route_is_tried_again_later_and_then_less_often() {
        let both = ports(&[(0, Some(1)), (0, Some(2))]);
        let (mut health, start) = (Health::default(), Instant::now());
        let width_at = |health: &Health, turns: u32| {
            plan(health, &both, &both, 8, start + RETRY * turns).len()
        };
        health.failed(Route { own: 0, owner: 0 }, RETRY, start);
        assert_eq!([0, 1].map(|turns| width_at(&health, turns)), [1, 2]);
        health.failed(Route { own: 0, owner: 0 }, RETRY, start + RETRY);
        assert_eq!([2, 3].map(|turns| width_at(&health, turns)), [1, 2]);
    }

    #[test]
    fn the_only_route_is_tried_even_after_a_failure_but_never_across_link_layers() {
        let (roce, infiniband) = (ports(&[(0, Some(1))]), ports(&[(0, None)]));
        let (mut health, now) = (Health::default(), Instant::now());
        health.failed(Route { own: 0, owner: 0 }, RETRY, now);
        assert_eq!(plan(&health, &roce, &roce, 1, now), [(0, 0)]);
        assert_eq!(plan(&health, &roce, &infiniband, 1, now), []);
    }
}
