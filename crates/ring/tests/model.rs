//! Loom runs the protocol in many interleavings, with the stale values that a weak memory may give.
//!
//! Each of the other tests breaks one rule, to show that the model would notice.

use std::rc::Rc;
use std::sync::atomic::Ordering::{self, Acquire, Relaxed, Release};

use ferrule_ring::{Control, Memory, Reader, Writer};
use loom::cell::Cell;
use loom::sync::Mutex;
use loom::sync::atomic::AtomicU64;

#[derive(Clone, Copy)]
struct Scenario {
    messages: &'static [u8],
    /// The reader is awake once for each of these, and reads that many times.
    stints: &'static [usize],
}

/// The ring holds two messages, so the later ones use slots again, or find it full.
const OVERFLOWING: Scenario = Scenario {
    messages: &[1, 2, 3, 4],
    stints: &[1],
};
const DOZING: Scenario = Scenario {
    messages: &[1, 2],
    stints: &[1, 0],
};

#[derive(Clone, Copy, PartialEq)]
enum Fault {
    None,
    /// Accesses to this word with this ordering are relaxed.
    Weakened(Control, Ordering),
    /// The reader sleeps whatever closing the ring says.
    NoRecheck,
    /// The reader does not look at the ring after reading the socket.
    SocketFirst,
    /// The writer returns to the ring while the socket still has bytes.
    NoWaitForSocket,
}

struct World {
    fault: Fault,
    words: [AtomicU64; 3],
    /// Not atomic, so that loom reports any access that the control words fail to order.
    slots: [Cell<u64>; 4],
    socket: Mutex<Vec<u8>>,
}

#[derive(Clone)]
struct Model(Rc<World>);

impl Model {
    fn word(&self, word: Control) -> &AtomicU64 {
        let words = [Control::State, Control::Head, Control::Received];
        &self.0.words[words.iter().position(|&other| other == word).unwrap()]
    }

    fn order(&self, word: Control, order: Ordering) -> Ordering {
        match self.0.fault == Fault::Weakened(word, order) {
            true => Relaxed,
            false => order,
        }
    }
}

impl Memory for Model {
    const SLOTS: u64 = 4;

    fn load(&self, word: Control, order: Ordering) -> u64 {
        let value = self.word(word).load(self.order(word, order));
        let is_hidden = word == Control::Received && self.0.fault == Fault::NoWaitForSocket;
        if is_hidden { 0 } else { value }
    }

    fn store(&self, word: Control, value: u64, order: Ordering) {
        self.word(word).store(value, self.order(word, order));
    }

    fn replace(&self, word: Control, old: u64, new: u64, order: Ordering) -> bool {
        let order = self.order(word, order);
        let swapped = self.word(word).compare_exchange(old, new, order, Relaxed);
        swapped.is_ok()
    }

    fn flip(&self, word: Control, bits: u64, order: Ordering) -> u64 {
        self.word(word).fetch_xor(bits, self.order(word, order))
    }

    fn get(&self, slot: usize) -> u64 {
        self.0.slots[slot].get()
    }

    fn set(&self, slot: usize, value: u64) {
        self.0.slots[slot].set(value);
    }
}

fn send_all(model: &Model, messages: &[u8]) {
    let (mut ring, mut sent) = (Writer::new(model.clone()), 0);
    for &message in messages {
        if !ring.write(&[message], sent) {
            model.0.socket.lock().unwrap().push(message);
            sent += u64::from(model.0.fault != Fault::NoWaitForSocket);
        }
    }
}

struct Receiver {
    world: Rc<World>,
    ring: Reader<Model>,
    received: u64,
    got: Vec<u8>,
}

impl Receiver {
    /// As `Reader::read` in the crate `channel` does.
    fn read(&mut self) {
        if self.ring.has_unread() {
            return self.ring.read(&mut self.got, self.received).unwrap();
        }
        let mut bytes = std::mem::take(&mut *self.world.socket.lock().unwrap());
        self.received += bytes.len() as u64;
        if self.world.fault == Fault::SocketFirst {
            self.got.append(&mut bytes);
        }
        self.ring.read(&mut self.got, self.received).unwrap();
        self.got.append(&mut bytes);
    }

    fn prepare_to_sleep(&mut self) {
        if self.ring.close() && self.world.fault != Fault::NoRecheck {
            self.read();
        }
    }
}

fn check(fault: Fault, Scenario { messages, stints }: Scenario) {
    let mut builder = loom::model::Builder::new();
    // Without a bound it takes minutes. `LOOM_MAX_PREEMPTIONS` sets another.
    builder.preemption_bound.get_or_insert(3);
    builder.check(move || {
        let model = Model(Rc::new(World {
            fault,
            words: Default::default(),
            slots: Default::default(),
            socket: Mutex::default(),
        }));
        let mut receiver = Receiver {
            world: model.0.clone(),
            ring: Reader::new(model.clone()),
            received: 0,
            got: Vec::new(),
        };
        let theirs = model.clone();
        let writer = loom::thread::spawn(move || send_all(&theirs, messages));
        for &reads in stints {
            receiver.ring.open(receiver.received);
            (0..reads).for_each(|_| receiver.read());
            receiver.prepare_to_sleep();
        }
        writer.join().unwrap();
        // Only the socket wakes the reader now.
        while !model.0.socket.lock().unwrap().is_empty() {
            receiver.read();
        }
        assert_eq!(receiver.got.len(), messages.len(), "a wake-up was lost");
        assert_eq!(receiver.got, messages, "the order changed");
    });
}

#[test]
fn every_message_arrives_once_and_in_order() {
    check(Fault::None, OVERFLOWING);
}

#[test]
fn a_reader_that_dozes_off_misses_nothing() {
    check(Fault::None, DOZING);
}

#[test]
#[should_panic(expected = "Causality violation")]
fn publishing_needs_release() {
    check(Fault::Weakened(Control::State, Release), OVERFLOWING);
}

#[test]
#[should_panic(expected = "Causality violation")]
fn reading_needs_acquire() {
    check(Fault::Weakened(Control::State, Acquire), OVERFLOWING);
}

#[test]
#[should_panic(expected = "Causality violation")]
fn freeing_slots_needs_release() {
    check(Fault::Weakened(Control::Head, Release), OVERFLOWING);
}

#[test]
#[should_panic(expected = "Causality violation")]
fn reusing_slots_needs_acquire() {
    check(Fault::Weakened(Control::Head, Acquire), OVERFLOWING);
}

#[test]
#[should_panic(expected = "a wake-up was lost")]
fn closing_needs_its_recheck() {
    check(Fault::NoRecheck, DOZING);
}

#[test]
#[should_panic(expected = "the order changed")]
fn the_ring_comes_before_the_socket() {
    check(Fault::SocketFirst, OVERFLOWING);
}

#[test]
#[should_panic(expected = "the order changed")]
fn the_writer_waits_until_the_socket_is_read() {
    check(Fault::NoWaitForSocket, OVERFLOWING);
}
