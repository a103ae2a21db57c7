use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::IpAddr;
use std::time::Duration;

use super::{Claims, Health, Member, Plan};

/// How many of the nodes at the head of an address's line are asked whether they live.
const CONSULTED: usize = 3;
/// For each node ahead in line: how long to wait before asking the head about an unclaimed address. Its claim
/// usually arrives first, which spares it a question from every node.
const ASK_AFTER: Duration = Duration::from_millis(50);
/// For each live node ahead in line: how long to wait before taking an address that it leaves unclaimed, as one
/// with a stalled watch would.
const TAKE_AFTER: Duration = Duration::from_secs(2);
/// How many ranks one step computes, which bounds its time. Further addresses wait for the next step.
const RANKS_PER_STEP: usize = 20_000;

/// One node's side of the election of every address.
#[derive(Debug, Default)]
pub struct Election {
    claims: Claims,
    vacancies: BTreeMap<IpAddr, Vacancy>,
}

/// An address that has no holder, or one that may have failed.
#[derive(Debug)]
struct Vacancy {
    /// Since when nobody has claimed it.
    since: Duration,
    /// Whether this node gave it up, and so knows before the others.
    left: bool,
    /// All members in order of rank; empty until computed.
    ranking: Vec<usize>,
}

/// What a step asks of the heartbeats and the announcer. Members are given by position.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Outcome {
    /// The members whose state a decision waits for.
    pub consult: BTreeSet<usize>,
    /// The silent holders of addresses that nobody has taken over yet.
    pub doubted: BTreeSet<usize>,
    /// The addresses that this node keeps against another's claim, and must announce again.
    pub contested: Vec<IpAddr>,
}

impl Election {
    /// Continues with the claims of an earlier run.
    pub fn resume(claims: Claims) -> Self {
        Self { claims, vacancies: BTreeMap::new() }
    }

    pub fn claims(&self) -> &Claims {
        &self.claims
    }

    /// Whether a step could have an effect although nothing but the time has changed.
    pub fn is_waiting(&self) -> bool {
        !self.vacancies.is_empty()
    }

    /// Must be called when members come or go, as that changes their positions.
    pub fn members_changed(&mut self) {
        self.vacancies.values_mut().for_each(|vacancy| vacancy.ranking.clear());
    }

    /// Takes and gives up addresses. `me` is this node's position in `members`.
    pub fn step(&mut self, now: Duration, plan: &Plan, members: &[Member], me: usize) -> Outcome {
        self.claims.retain(|address, _| plan.addresses.contains_key(address));
        self.vacancies.retain(|address, _| plan.addresses.contains_key(address));
        let mut claimants: HashMap<IpAddr, Vec<(usize, u64)>> = HashMap::new();
        for (position, member) in members.iter().enumerate().filter(|(position, _)| *position != me) {
            for (address, term) in member.record.iter().flat_map(|record| &record.claims) {
                claimants.entry(*address).or_default().push((position, *term));
            }
        }
        // A node without rules that hears nobody can serve nothing, and may have been removed while it was off.
        let alone = members.len() > 1 && members.iter().filter(|member| member.health != Health::Dead).count() == 1;
        if alone && members[me].record.as_ref().is_some_and(|record| !record.serving) {
            *self = Self::default();
            return Outcome::default();
        }
        let mut step = Step { now, members, me, ranks_left: RANKS_PER_STEP, outcome: Outcome::default() };
        for &address in plan.addresses.keys() {
            let claimants = claimants.get(&address).map_or(&[][..], Vec::as_slice);
            let contest = Contest { address, plan, claimants };
            let held = self.claims.get(&address).copied();
            if held.is_some_and(|term| step.keeps(&contest, term)) {
                continue;
            }
            self.claims.remove(&address);
            if claimants.iter().any(|(position, _)| members[*position].health == Health::Alive) {
                self.vacancies.remove(&address);
                continue;
            }
            let vacancy = Vacancy { since: now, left: held.is_some(), ranking: Vec::new() };
            if step.takes(&contest, self.vacancies.entry(address).or_insert(vacancy)) {
                let last_term = claimants.iter().map(|(_, term)| *term).max().unwrap_or(0);
                self.claims.insert(address, last_term.saturating_add(1));
                self.vacancies.remove(&address);
            }
        }
        step.outcome
    }
}

struct Contest<'a> {
    address: IpAddr,
    plan: &'a Plan,
    /// The peers that claim the address, live or not, with their terms.
    claimants: &'a [(usize, u64)],
}

/// How well a node can serve an address. Only the fittest live nodes may hold it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Fitness {
    /// Whether it has a link that surely leads to the clients.
    linked: bool,
    serving: bool,
}

const FITTEST: Fitness = Fitness { linked: true, serving: true };

impl Contest<'_> {
    fn fitness(&self, member: &Member) -> Option<Fitness> {
        let record = member
            .record
            .as_ref()
            .filter(|_| member.health != Health::Dead && self.plan.allows(self.address, &member.name))?;
        let of_family = |own: IpAddr| own.is_ipv4() == self.address.is_ipv4();
        let has_family = record.links.iter().flat_map(|link| &link.addresses).any(|own| of_family(own.addr()))
            || self.plan.nodes.get(&member.name).is_some_and(|all| all.iter().copied().any(of_family));
        if !has_family {
            return None;
        }
        let linked = self.plan.links(self.address, &member.name, &record.links).map(|(_, sure)| sure).max()?;
        Some(Fitness { linked, serving: record.serving })
    }

    fn rank(&self, member: &Member) -> impl Ord + use<> {
        self.plan.rank(self.address, &member.name)
    }

    /// The fitness of a member that is in a state to take the address.
    fn readiness(&self, member: &Member) -> Option<Fitness> {
        self.fitness(member).filter(|_| member.record.as_ref().is_some_and(|record| !record.restarting))
    }
}

struct Step<'a> {
    now: Duration,
    members: &'a [Member],
    me: usize,
    ranks_left: usize,
    outcome: Outcome,
}

impl Step<'_> {
    fn keeps(&mut self, contest: &Contest, term: u64) -> bool {
        let Some(fitness) = contest.fitness(&self.members[self.me]) else { return false };
        let outclassed = |member: &Member| member.health == Health::Alive && contest.readiness(member) > Some(fitness);
        if fitness < FITTEST && self.members.iter().any(outclassed) {
            return false;
        }
        // The better connected node wins, so one that was cut off takes nothing on its return.
        let strength = |member: &Member, term| (member.reach, term, Reverse(contest.rank(member)));
        for &(position, their_term) in contest.claimants {
            let rival = &self.members[position];
            if rival.health == Health::Dead {
                continue;
            }
            self.outcome.consult.insert(position);
            if rival.current && rival.health == Health::Alive {
                if strength(rival, their_term) > strength(&self.members[self.me], term) {
                    return false;
                }
                self.outcome.contested.push(contest.address);
            }
        }
        true
    }

    fn takes(&mut self, contest: &Contest, vacancy: &mut Vacancy) -> bool {
        let members = self.members;
        self.outcome.doubted.extend(contest.claimants.iter().map(|(position, _)| position));
        let may_live = contest.claimants.iter().any(|(position, _)| members[*position].health == Health::Suspect);
        if may_live || members[self.me].reach == 0 {
            vacancy.since = self.now;
        }
        // A step's time must not grow with the cluster, so each walk of the members below ends as early as it can.
        let nobody = contest
            .plan
            .addresses
            .get(&contest.address)
            .and_then(|it| it.only.as_ref())
            .is_some_and(BTreeSet::is_empty);
        if nobody || (members[self.me].reach == 0 && contest.claimants.is_empty() && !vacancy.left) {
            return false;
        }
        if vacancy.ranking.is_empty() {
            if self.ranks_left == 0 {
                return false;
            }
            self.ranks_left = self.ranks_left.saturating_sub(members.len());
            vacancy.ranking = (0..members.len()).collect();
            vacancy.ranking.sort_by_cached_key(|position| contest.rank(&members[*position]));
        }
        let all = || members.iter().filter_map(|member| contest.readiness(member));
        let Some(best) = all().find(|fitness| *fitness == FITTEST).or_else(|| all().max()) else { return false };
        let line = || vacancy.ranking.iter().copied().filter(|it| contest.readiness(&members[*it]) == Some(best));
        let waited = self.now.saturating_sub(vacancy.since);
        let concerned = waited.div_duration_f64(ASK_AFTER) as usize + 1;
        let ahead = line().take(concerned).position(|position| position == self.me).map(|ahead| ahead as u32);
        if !may_live && members[self.me].reach > 0 && ahead.is_some_and(|ahead| waited >= TAKE_AFTER * ahead) {
            return true;
        }
        // Whoever sees the holder go tells the head of the line, which may not be watching it.
        let witness = vacancy.left || !contest.claimants.is_empty();
        if witness || ahead.is_some() {
            self.outcome.consult.extend(line().take_while(|position| *position != self.me).take(CONSULTED));
        }
        false
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::super::{Candidates, Link, Record, Scope, rank};
    use super::*;
    use crate::net::Mac;

    const ADDRESS: IpAddr = IpAddr::V4(std::net::Ipv4Addr::new(192, 0, 2, 200));

    /// Three healthy nodes on the address's subnet, in order of rank.
    fn members() -> Vec<Member> {
        let link = Link {
            name: "eth0".into(),
            mac: Mac([2; 6]),
            addresses: vec!["192.0.2.1/24".parse().unwrap()],
            primary: true,
        };
        let record = Arc::new(Record { links: vec![link], serving: true, ..Record::default() });
        let member = |name: &str| Member {
            name: name.into(),
            reach: 3,
            record: Some(record.clone()),
            current: true,
            ..Member::default()
        };
        let mut members = vec![member("a"), member("b"), member("c")];
        members.sort_by_key(|member| rank(&member.name, ADDRESS));
        members
    }

    fn record(member: &mut Member) -> &mut Record {
        Arc::make_mut(member.record.as_mut().unwrap())
    }

    /// The term with which the second in rank holds the address after `seconds`, having started with `term`.
    fn second_holds(term: Option<u64>, seconds: u64, change: fn(&mut [Member])) -> Option<u64> {
        second_holds_in(Scope::default(), term, seconds, change)
    }

    fn second_holds_in(scope: Scope, term: Option<u64>, seconds: u64, change: fn(&mut [Member])) -> Option<u64> {
        let candidates = Candidates { scopes: [0].into(), ..Candidates::default() };
        let plan = Plan { addresses: [(ADDRESS, candidates)].into(), scopes: vec![scope], ..Plan::default() };
        let mut members = members();
        change(&mut members);
        let mut election = Election::resume(term.map(|term| (ADDRESS, term)).into_iter().collect());
        election.step(Duration::ZERO, &plan, &members, 1);
        election.step(Duration::from_secs(seconds), &plan, &members, 1);
        election.claims().get(&ADDRESS).copied()
    }

    fn claim(member: &mut Member, term: u64, health: Health, reach: u32) {
        record(member).claims.insert(ADDRESS, term);
        (member.health, member.reach) = (health, reach);
    }

    #[test]
    fn the_rank_is_the_digest_of_node_and_address() {
        // The output of `printf 'node1#192.0.2.200' | sha256sum`.
        assert_eq!(
            hex::encode(rank("node1", ADDRESS)),
            "cbd3a6277c28f48b33bd1afbc411e5b4654b5c0f074c755c389696f9eac96dda"
        );
    }

    #[test]
    fn a_vacant_address_goes_to_the_first_live_node_that_can_serve_it() {
        assert_eq!(second_holds(None, 1, |_| {}), None);
        assert_eq!(second_holds(None, 0, |it| it[0].health = Health::Dead), Some(1));
        assert_eq!(second_holds(None, 0, |it| record(&mut it[0]).links.clear()), Some(1));
        assert_eq!(second_holds(None, 0, |it| record(&mut it[0]).restarting = true), Some(1));
        assert_eq!(second_holds(None, 0, |it| record(&mut it[0]).serving = false), Some(1));
        assert_eq!(second_holds(None, 0, |it| claim(&mut it[0], 7, Health::Dead, 3)), Some(8));
        assert_eq!(second_holds(None, 9, |it| claim(&mut it[0], 7, Health::Suspect, 3)), None);
    }

    #[test]
    fn a_scope_narrows_the_nodes_and_links_and_weighs_the_rest() {
        let second = members().swap_remove(1).name;
        let named = || Scope { interfaces: vec!["eth1".into()], ..Scope::default() };
        assert_eq!(second_holds_in(named(), Some(1), 9, |_| {}), None);
        assert_eq!(second_holds_in(named(), None, 0, |it| record(&mut it[1]).links[0].name = "eth1".into()), Some(1));
        let only = Scope { nodes: Some([second.clone()].into()), ..Scope::default() };
        assert_eq!(second_holds_in(only, None, 0, |_| {}), Some(1));
        assert_eq!(
            second_holds_in(Scope { weights: [(second, 1)].into(), ..Scope::default() }, None, 0, |_| {}),
            Some(1)
        );
    }

    #[test]
    fn a_node_without_rules_that_hears_nobody_holds_nothing() {
        let stranded = |it: &mut [Member]| {
            (it[0].health, it[2].health, record(&mut it[1]).serving) = (Health::Dead, Health::Dead, false)
        };
        assert_eq!([None, Some(1)].map(|term| second_holds(term, 9, stranded)), [None, None]);
    }

    #[test]
    fn a_node_without_the_addresss_family_never_holds() {
        assert_eq!(
            second_holds(None, 0, |it| record(&mut it[0]).links[0].addresses = vec!["2001:db8::1/64".parse().unwrap()]),
            Some(1)
        );
        assert_eq!(
            second_holds(None, 9, |it| it
                .iter_mut()
                .for_each(|it| record(it).links[0].addresses = vec!["2001:db8::1/64".parse().unwrap()])),
            None
        );
    }

    #[test]
    fn a_node_ahead_that_does_nothing_is_passed_over() {
        assert_eq!(second_holds(None, 2, |_| {}), Some(1));
    }

    #[test]
    fn a_node_that_is_still_asking_around_takes_nothing() {
        assert_eq!(second_holds(None, 9, |it| it[1].reach = 0), None);
    }

    #[test]
    fn a_holder_stays_for_a_better_rank_but_not_for_a_better_link() {
        assert_eq!(second_holds(Some(4), 9, |_| {}), Some(4));
        assert_eq!(second_holds(Some(4), 9, |it| record(&mut it[1]).links.clear()), None);
        let elsewhere = |it: &mut [Member]| record(&mut it[1]).links[0].addresses = vec!["10.0.0.1/8".parse().unwrap()];
        assert_eq!(second_holds(Some(4), 9, elsewhere), None);
    }

    #[test]
    fn rival_claims_are_settled_by_reach_then_term_then_rank() {
        assert_eq!(second_holds(Some(4), 0, |it| claim(&mut it[0], 9, Health::Alive, 2)), Some(4));
        assert_eq!(second_holds(Some(4), 0, |it| claim(&mut it[2], 1, Health::Alive, 4)), None);
        assert_eq!(second_holds(Some(4), 0, |it| claim(&mut it[0], 3, Health::Alive, 3)), Some(4));
        assert_eq!(second_holds(Some(4), 0, |it| claim(&mut it[2], 5, Health::Alive, 3)), None);
        assert_eq!(second_holds(Some(4), 0, |it| claim(&mut it[2], 4, Health::Alive, 3)), Some(4));
        assert_eq!(second_holds(Some(4), 0, |it| claim(&mut it[0], 4, Health::Alive, 3)), None);
    }
}
