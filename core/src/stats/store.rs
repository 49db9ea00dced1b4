//! The process's supply of records, and its own counters.

use std::path::PathBuf;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicI32, AtomicU64};
use std::sync::{Mutex, OnceLock};

use log::LevelFilter;
use rustc_hash::FxHashMap;

use super::directory::Directory;
use super::file::{FIRST_CHUNK_BYTES, Header, Record, StatsFile};
use super::format::{self, header, kind, record};
use super::program::{self, Program};
use super::{Counter, Path, ProcessCounter, Reason, Summary, Sums, dump};
use crate::config;
use crate::sys::per_process::PerProcess;
use crate::sys::{Result, lock};

/// After the file has failed to grow, this many records go to the heap before the next try.
const GROWTH_PAUSE: u32 = 1024;

static CHOSEN_DIRECTORY: OnceLock<PathBuf> = OnceLock::new();
static STORE: PerProcess<Store> = PerProcess::new();
/// The pid that has a file, or 0. Unlike `STORE` it can be asked without allocating, and it is
/// right in the child of a vfork.
static PUBLISHER: AtomicI32 = AtomicI32::new(0);

/// Sets where files go, whatever the settings say.
pub fn publish_in(directory: PathBuf) {
    let _ = CHOSEN_DIRECTORY.set(directory);
}

/// Creates this process's file, unless that has been tried already.
pub fn publish() {
    Store::published();
}

/// Whether this process has a file.
pub fn is_published() -> bool {
    let publisher = PUBLISHER.load(Acquire);
    publisher != 0 && publisher == rustix::process::getpid().as_raw_pid()
}

pub(crate) fn published_file() -> Option<&'static StatsFile> {
    STORE.get().file()
}

/// Removes this process's file for good, if it has one. Records stay usable.
pub fn withdraw() {
    if is_published()
        && let Some(file) = STORE.get().file()
    {
        PUBLISHER.store(0, Relaxed);
        file.remove(|| STORE.get().final_sums());
        dump::write_if_wanted(STORE.get());
    }
}

/// Sees to it that the counts of the child, and of this process, outlast them. The caller keeps
/// other forks out.
pub(crate) fn prepare_to_fork() {
    let file = is_published().then(published_file).flatten();
    if program::current_totals().is_none()
        && let Some(program) = Program::inherited().or_else(|| Some(file?.program.clone()))
    {
        match open_directory().and_then(|directory| program.start_totals(&directory)) {
            Ok(totals) => file.into_iter().for_each(|file| file.leave_to(totals)),
            Err(error) => log::info!("the counts of ended processes are not kept: {error}"),
        }
    }
}

fn open_directory() -> Result<Directory> {
    let chosen = (CHOSEN_DIRECTORY.get()).or_else(|| config::current().stats_dir.as_ref());
    Directory::open(chosen.map(PathBuf::as_path))
}

/// The log level that `accel stats` has set for this process.
fn requested_log_level() -> Option<LevelFilter> {
    format::decode_log_level(STORE.get().header()[header::LOG_LEVEL].load(Relaxed))
}

/// Adds to a counter of the process, from any thread.
pub fn count(counter: ProcessCounter, n: u64) {
    STORE.get().header()[header::PROCESS_COUNTERS][counter.index()].fetch_add(n, Relaxed);
}

/// Adds to a word that no other thread is writing, without a locked instruction.
#[inline]
pub(super) fn add_alone(word: &AtomicU64, n: u64) {
    word.store(word.load(Relaxed).wrapping_add(n), Relaxed);
}

#[derive(Clone, Copy)]
pub(super) struct Slot {
    pub record: &'static Record,
    /// As in the record, which other processes can write.
    pub serial: u64,
    listed: bool,
}

pub(super) struct Store {
    /// Holds `None` if creating the file failed.
    file: OnceLock<Option<StatsFile>>,
    /// Stands in while there is no file.
    private_header: Header,
    pool: Mutex<Pool>,
}

#[derive(Default)]
struct Pool {
    /// Records of the file that were never used, and whose pages need not be touched yet.
    fresh: &'static [Record],
    freed: Vec<&'static Record>,
    freed_unlisted: Vec<&'static Record>,
    /// Every record of the file.
    chunks: Vec<&'static [Record]>,
    /// By outcome and cause.
    tallies: FxHashMap<(u64, Option<String>), &'static Record>,
    last_serial: u64,
    file_length: usize,
    growth_pause: u32,
}

impl Default for Store {
    fn default() -> Self {
        Self {
            file: OnceLock::new(),
            private_header: [const { AtomicU64::new(0) }; _],
            pool: Mutex::default(),
        }
    }
}

impl Store {
    pub fn published() -> &'static Self {
        let store = STORE.get();
        store.file.get_or_init(|| {
            let file = store
                .create_file()
                .inspect_err(|error| log::info!("counters are not published: {error}"))
                .ok()?;
            PUBLISHER.store(rustix::process::getpid().as_raw_pid(), Release);
            config::override_log_level(requested_log_level);
            Some(file)
        });
        store
    }

    fn create_file(&self) -> Result<StatsFile> {
        let (file, records) = StatsFile::create(&open_directory()?)?;
        let mut pool = lock(&self.pool);
        pool.file_length = FIRST_CHUNK_BYTES;
        pool.supply(records);
        for position in header::PROCESS_COUNTERS {
            file.header[position].store(self.private_header[position].load(Relaxed), Relaxed);
        }
        Ok(file)
    }

    fn file(&self) -> Option<&StatsFile> {
        self.file.get()?.as_ref()
    }

    pub fn header(&self) -> &Header {
        self.file().map_or(&self.private_header, |file| file.header)
    }

    /// Every record of the file, free ones too.
    pub fn records(&self) -> impl Iterator<Item = &'static Record> + use<> {
        let chunks = lock(&self.pool).chunks.clone();
        chunks.into_iter().flatten()
    }

    fn final_sums(&self) -> Sums {
        let head: Vec<_> = self.header()[..header::SUMS.end]
            .iter()
            .map(|word| word.load(Relaxed))
            .collect();
        let mut sums = Sums::at(&head, header::SUMS);
        let in_use = self
            .records()
            .filter(|words| words[record::KIND].load(Relaxed) != kind::FREE);
        in_use.for_each(|words| sums.add_record(&copy(words), true));
        sums
    }

    /// Puts a socket's latest bytes through the kernel under the reason that it has now.
    pub fn book(&self, words: &Record, socket: Summary<'_>) {
        if let (reason, bytes @ 1..) = socket.unbooked()
            && let Some(sum) = self.header()[header::KERNEL_BYTES_BY_REASON].get(reason)
        {
            // In this order, a reader may miss them for a moment but never has them twice.
            add_alone(&words[record::SOCKET_BOOKED], bytes);
            sum.fetch_add(bytes, Release);
        }
    }

    /// A record of zeros.
    pub fn take(&self) -> Slot {
        let mut pool = lock(&self.pool);
        let in_file = self.file().and_then(|file| pool.take_listed(file));
        let record = in_file.unwrap_or_else(|| {
            add_alone(&self.header()[header::UNLISTED], 1);
            let allocate = || &Box::leak(Box::new(Unlisted([const { AtomicU64::new(0) }; _]))).0;
            pool.freed_unlisted.pop().unwrap_or_else(allocate)
        });
        pool.last_serial += 1;
        Slot {
            record,
            serial: pool.last_serial,
            listed: in_file.is_some(),
        }
    }

    /// Frees a record, and adds its counters to the totals of its kind.
    pub fn release(&self, slot: Slot) {
        let (words, header) = (slot.record, self.header());
        let kind = words[record::KIND].load(Relaxed);
        words[record::KIND].store(kind::FREE, Relaxed);
        let mut pool = lock(&self.pool);
        match kind {
            kind::RING => {
                add_alone(&header[header::CLOSED_RINGS], 1);
                add_counters(
                    &header[header::CLOSED_RING_COUNTERS],
                    &words[record::COUNTERS..],
                );
            }
            kind::SOCKET => {
                add_alone(&header[header::CLOSED_SOCKETS], 1);
                add_counters(
                    &header[header::CLOSED_SOCKET_COUNTERS],
                    &words[record::SOCKET_COUNTERS],
                );
                let socket = copy(words);
                self.book(words, Summary(&socket));
                let outcome = Summary(&socket).outcome();
                let (_, reason) = format::decode_route(outcome);
                header[header::CLOSED_BY_REASON]
                    .get(usize::from(reason))
                    .inspect(|sum| add_alone(sum, 1));
                if pool.tally(slot, (outcome, format::decode_cause(&socket, reason))) {
                    return;
                }
            }
            _ => {}
        }
        words.iter().for_each(|word| word.store(0, Release));
        if slot.listed {
            pool.freed.push(slot.record);
        } else {
            add_alone(&header[header::UNLISTED], 1u64.wrapping_neg());
            pool.freed_unlisted.push(slot.record);
        }
    }
}

/// Aligned so that, as in the file, no two records share a pair of cache lines.
#[repr(align(128))]
struct Unlisted(Record);

pub(super) fn copy(record: &Record) -> [u64; record::WORDS] {
    std::array::from_fn(|position| record[position].load(Relaxed))
}

fn add_counters(totals: &[AtomicU64], counters: &[AtomicU64]) {
    for (total, counter) in totals.iter().zip(counters) {
        add_alone(total, counter.load(Relaxed));
    }
}

impl Pool {
    fn supply(&mut self, records: &'static [Record]) {
        self.fresh = records;
        self.chunks.push(records);
    }

    /// Adds a closed socket to the tally of its outcome. The first one's record becomes that
    /// tally, and then this returns true.
    fn tally(&mut self, slot: Slot, outcome: (u64, Option<String>)) -> bool {
        let words = slot.record;
        if let Some(tally) = self.tallies.get(&outcome) {
            add_alone(&tally[record::TALLY_SOCKETS], 1);
            add_counters(&tally[record::COUNTERS..], &words[record::SOCKET_COUNTERS]);
            return false;
        }
        if slot.listed {
            words[record::SOCKET_OUTCOME].store(outcome.0, Relaxed);
            words[record::ROUTE].store(
                format::encode_route(Path::Kernel, Some(Reason::Closing)),
                Relaxed,
            );
            words[record::TALLY_SOCKETS].store(1, Relaxed);
            words[record::KIND].store(kind::TALLY, Release);
            self.tallies.insert(outcome, slot.record);
        }
        slot.listed
    }

    fn take_listed(&mut self, file: &StatsFile) -> Option<&'static Record> {
        if let Some(record) = self.freed.pop() {
            return Some(record);
        }
        if self.fresh.is_empty() {
            self.grow(file);
        }
        self.fresh.split_off_first()
    }

    fn grow(&mut self, file: &StatsFile) {
        if self.growth_pause > 0 {
            self.growth_pause -= 1;
            return;
        }
        match file.grow(&mut self.file_length) {
            Ok(records) => self.supply(records),
            Err(error) => {
                log::info!("the stats file cannot grow: {error}");
                self.growth_pause = GROWTH_PAUSE;
            }
        }
    }
}
