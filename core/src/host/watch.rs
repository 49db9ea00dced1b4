//! Following the rules while the service thread runs: by our own privilege, or through the guardian.

use std::os::fd::RawFd;
use std::sync::Mutex;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::task::Poll;
use std::time::Duration;

use rustix::net::RecvFlags;

use crate::guardian::message::{Order, Request};
use crate::guardian::{self, Contact, Tuple};
use crate::handover::Sight;
use crate::service;
use crate::sys::clock::Moment;
use crate::sys::filters::{Cgroup, RuleNotices, Watcher};
use crate::sys::per_process::PerProcess;
use crate::sys::private_fd::PrivateFd;
use crate::sys::{self, Errno, lock, network, privilege};

const CGROUP_GAP: Duration = Duration::from_millis(500);

/// A forked child goes on counting, since its sockets remember their generations.
static GENERATION: AtomicU64 = AtomicU64::new(0);
static CHANGES: AtomicU64 = AtomicU64::new(0);
static WATCH: PerProcess<Mutex<Option<Watch>>> = PerProcess::new();

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rules {
    pub generation: u64,
    pub sight: Sight,
}

struct Watch {
    namespace: Option<u64>,
    source: Source,
    /// Some flow has been told that there may be rules.
    is_wary: bool,
    /// The line to the service that has introduced a partner. It knows the rules between the namespaces.
    introducer: Option<PrivateFd>,
    /// On trust. They outlast the guardian, for the flows that cannot leave without one.
    lent: Option<RuleNotices>,
}

struct OwnWatcher {
    watcher: Watcher,
    cgroup: Cgroup,
    /// Whether the cgroup has filters, and when to ask again.
    has_filters: (bool, Moment),
}

impl OwnWatcher {
    fn new(watcher: Watcher) -> Box<Self> {
        let mut cgroup = Cgroup::of("self");
        Box::new(Self {
            has_filters: (cgroup.has_filters(), Moment::now() + CGROUP_GAP),
            watcher,
            cgroup,
        })
    }

    fn look(&mut self) -> sys::Result<bool> {
        let ((had_filters, due), now) = (self.has_filters, Moment::now());
        if now >= due {
            self.has_filters = (self.cgroup.has_filters(), now + CGROUP_GAP);
        }
        Ok(self.watcher.look()? || self.has_filters.0 != had_filters)
    }
}

enum Source {
    Own(Box<OwnWatcher>),
    /// As it last was, if there is one.
    Guardian(Option<Contact>),
}

impl Watch {
    fn start() -> Self {
        let watcher =
            privilege::is_network_admin().then(|| Watcher::open(&crate::config::current().xdp));
        let watcher = watcher.and_then(|it| {
            it.inspect_err(|error| log::info!("cannot watch the host's rules: {error}"))
                .ok()
        });
        Self {
            namespace: network::namespace(),
            is_wary: false,
            introducer: None,
            lent: None,
            source: watcher.map_or(Source::Guardian(None), |watcher| {
                Source::Own(OwnWatcher::new(watcher))
            }),
        }
    }

    fn sight(&self) -> Sight {
        match &self.source {
            Source::Own(source) if source.has_filters.0 => Sight::Unseen,
            Source::Own(source) => sight_of(Some(&source.watcher)),
            Source::Guardian(contact) => contact.map_or(Sight::Unseen, |it| it.offer.sight),
        }
    }

    fn rules(&mut self, namespace: Option<u64>) -> Rules {
        let sight = if namespace == self.namespace {
            self.sight()
        } else {
            Sight::Unseen
        };
        // These rules may be younger than the handshakes that came before the watch.
        if sight == Sight::Filtered && !self.is_wary {
            advance();
        }
        self.is_wary |= sight != Sight::Open;
        Rules {
            generation: generation(),
            sight,
        }
    }

    /// The service sends one byte and hangs up. Without it, probes find a change.
    fn hear_introducer(&mut self) {
        let hear =
            |line: &PrivateFd| line.with(|fd| rustix::net::recv(fd, &mut [0], RecvFlags::DONTWAIT));
        match self.introducer.as_ref().map(hear) {
            None | Some(Err(Errno::AGAIN)) => return,
            Some(Ok((1, _))) => advance(),
            Some(_) => {}
        }
        self.introducer = None;
    }

    fn hear_lent(&mut self, guardian: Option<Contact>) {
        match (self.lent.as_ref().map(RuleNotices::take), guardian) {
            (Some(Ok(false)), _) => {}
            (Some(Ok(true)), None) => note_change(),
            // The guardian's own word follows.
            (Some(Ok(true)), Some(_)) => _ = CHANGES.fetch_add(1, SeqCst),
            (Some(Err(_)), _) => {
                self.lent = None;
                CHANGES.fetch_add(1, SeqCst);
            }
            (None, Some(guardian)) if guardian.offer.lends => {
                let request = Request::new(Order::LendNotices, Tuple::default());
                if let Poll::Ready(Ok(answer)) = guardian.tenure.inquire(request, &[]) {
                    self.lent = RuleNotices::adopt(answer.files);
                }
            }
            (None, _) => {}
        }
    }

    fn follow(&mut self, latest: Option<Contact>) {
        self.hear_lent(latest);
        if let Source::Guardian(known) = &mut self.source {
            let has_changed = match std::mem::replace(known, latest) {
                Some(known) if latest.is_some_and(|it| it.has_news_since(known)) => {
                    return note_change();
                }
                // Nothing would tell a stranded flow of the next one.
                Some(_) if latest.is_none() && self.lent.is_none() => return note_change(),
                Some(known) => Some(known) != latest,
                // The rules that it knows of may be younger than our last probes.
                None => self.is_wary && latest.is_some_and(|it| it.offer.sight == Sight::Filtered),
            };
            has_changed.then(advance);
        }
    }
}

pub fn sight_of(watcher: Option<&Watcher>) -> Sight {
    match watcher {
        Some(watcher) if watcher.is_open() => Sight::Open,
        Some(watcher) if !watcher.has_blind_spot() => Sight::Filtered,
        _ => Sight::Unseen,
    }
}

fn advance() {
    GENERATION.fetch_add(1, SeqCst);
}

fn note_change() {
    CHANGES.fetch_add(1, SeqCst);
    advance();
}

/// Rises when a rule has changed, and not when a watch ends that lent notices outlast.
pub fn changes() -> u64 {
    CHANGES.load(SeqCst)
}

/// Rises whenever a rule may have changed, as far as anybody has been watching.
#[inline]
pub fn generation() -> u64 {
    GENERATION.load(SeqCst)
}

/// The rules for a socket of this network namespace. It starts the watch.
pub fn rules(namespace: Option<u64>) -> Rules {
    // Its end ends the watch.
    service::want();
    let mut watch = lock(WATCH.get());
    let watch = watch.get_or_insert_with(Watch::start);
    if matches!(watch.source, Source::Guardian(None)) {
        watch.follow(
            guardian::reach(false)
                .ok()
                .and_then(|_| guardian::responsive()),
        );
    }
    watch.rules(namespace)
}

/// Keeps the line of an introduction, unless an earlier one serves as well.
pub fn follow_introducer(line: PrivateFd) {
    let mut watch = lock(WATCH.get());
    let watch = watch.get_or_insert_with(Watch::start);
    watch.hear_introducer();
    watch.introducer.get_or_insert(line);
}

/// The same as [`rules`] for the service thread, which opens nothing.
pub fn sight(namespace: Option<u64>) -> Sight {
    (lock(WATCH.get()).as_mut()).map_or(Sight::Unseen, |watch| watch.rules(namespace).sight)
}

/// For the service thread, whenever one of [`descriptors`] is readable, and now and then. Says whether
/// any flow's admission may need renewing.
pub fn look() -> bool {
    let mut watch = lock(WATCH.get());
    let Some(watch) = watch.as_mut() else {
        return false;
    };
    watch.hear_introducer();
    match &mut watch.source {
        Source::Guardian(_) => watch.follow(guardian::responsive()),
        Source::Own(source) => match source.look() {
            Ok(false) => {}
            Ok(true) => note_change(),
            Err(_) => {
                watch.source = Source::Guardian(None);
                advance();
            }
        },
    }
    watch.is_wary
}

/// How soon [`look`] has to run again, to notice that the guardian which watches for us is stopped.
pub fn patience() -> Option<Duration> {
    let is_guardians = |watch: &Watch| matches!(watch.source, Source::Guardian(Some(_)));
    (lock(WATCH.get()).as_ref().is_some_and(is_guardians)).then(guardian::patience)?
}

pub fn descriptors() -> Vec<RawFd> {
    let mut all = Vec::from_iter(guardian::descriptor());
    if let Some(watch) = &*lock(WATCH.get()) {
        all.extend(watch.introducer.as_ref().map(PrivateFd::number));
        all.extend(watch.lent.iter().flat_map(RuleNotices::descriptors));
        if let Source::Own(source) = &watch.source {
            all.extend(source.watcher.descriptors());
        }
    }
    all
}

/// Called when the process has lost some. Our own watcher may no longer be shown BPF programs.
pub fn follow_privileges() {
    if let Some(watch) = &mut *lock(WATCH.get())
        && let Source::Own(_) = watch.source
    {
        watch.source = Watch::start().source;
        match watch.source {
            Source::Own(_) => advance(),
            Source::Guardian(_) => watch.is_wary = true,
        }
    }
}

/// Whatever changes from now on goes unnoticed.
pub fn stop() {
    let mut watch = lock(WATCH.get());
    if watch
        .take()
        .is_some_and(|watch| watch.sight() != Sight::Unseen)
    {
        advance();
    }
}
