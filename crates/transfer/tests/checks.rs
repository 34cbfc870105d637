//! The safe constructors refuse what would reach outside the memory that they are given.

use std::sync::Arc;

use ferrule_transfer::local::{self, Local};
use ferrule_transfer::{
    Direction, Item, Kind, Layout, Memory, Owner, Remote, Transport, host_id, process_id, registry,
    submit,
};

fn memory(writable: bool) -> Memory {
    let mut bytes = vec![0u8; 8];
    let address = bytes.as_mut_ptr() as usize;
    // SAFETY: the memory owns the vector, which nothing else uses.
    unsafe { Memory::new(address, 8, writable, None, Arc::new(bytes)) }
}

/// A handle to a new read-only buffer of 8 bytes. The handle claims `len` and `writable`.
fn handle(owner: u128, len: usize, writable: bool) -> Arc<Remote> {
    let region = registry::register(memory(false), None);
    let owner = Owner {
        id: owner,
        host: host_id().into(),
        pid: 0,
        table: None,
        address: ([127, 0, 0, 1], 0).into(),
        server_key: None,
    };
    Arc::new(Remote {
        owner: Arc::new(owner),
        key: region.key(),
        slot: region.slot(),
        len,
        writable,
        on_device: false,
        location: None,
    })
}

fn span(len: usize) -> Layout {
    Layout::contiguous(0, len)
}

#[test]
fn an_item_stays_within_both_sides_and_their_rights() {
    let refusal = |direction, remote_len, writable, here, there| {
        let remote = handle(process_id(), remote_len, false);
        let item = Item::new(direction, remote, span(there), memory(writable), span(here));
        item.err().map(|error| error.kind)
    };
    assert_eq!(refusal(Direction::Read, 8, true, 8, 8), None);
    assert_eq!(refusal(Direction::Read, 9, true, 9, 9), Some(Kind::Range));
    assert_eq!(refusal(Direction::Read, 4, true, 8, 8), Some(Kind::Range));
    assert_eq!(refusal(Direction::Read, 8, true, 4, 8), Some(Kind::Range));
    assert_eq!(
        refusal(Direction::Read, 8, false, 8, 8),
        Some(Kind::ReadOnly)
    );
    assert_eq!(
        refusal(Direction::Write, 8, true, 8, 8),
        Some(Kind::ReadOnly)
    );
}

#[test]
fn memory_can_be_narrowed_but_not_widened() {
    assert!(memory(true).narrowed(9, true).is_err());
    assert!(!memory(false).narrowed(8, true).unwrap().is_writable());
    assert_eq!(memory(true).narrowed(3, true).unwrap().len(), 3);
}

#[test]
fn a_lease_refuses_a_handle_that_claims_more_than_the_owner_registered() {
    let refusal = |len, writable| local::lease(&handle(process_id(), len, writable)).err();
    assert!(refusal(8, false).is_none());
    assert_eq!(refusal(9, false).unwrap().kind, Kind::Range);
    assert_eq!(refusal(8, true).unwrap().kind, Kind::ReadOnly);
}

#[test]
fn one_transfer_has_one_owner() {
    let read = |owner| {
        let remote = handle(owner, 8, false);
        Item::new(Direction::Read, remote, span(8), memory(true), span(8)).unwrap()
    };
    let transport: Arc<dyn Transport> = Arc::new(Local);
    let outcome = |items| submit(&transport, items, None).outcome().unwrap();
    assert!(outcome(vec![read(process_id()), read(process_id())]).is_ok());
    assert!(outcome(vec![read(process_id()), read(1)]).is_err());
}
