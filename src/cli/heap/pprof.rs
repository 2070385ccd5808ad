//! The profile as pprof reads it. Field numbers are those of `proto/profile.proto` in google/pprof.

use std::collections::HashMap;
use std::io::{self, Write};

use super::profile::{Amount, Profile};
use crate::report::Plain;

pub(super) fn write(profile: &Profile, out: &mut dyn Write) -> io::Result<()> {
    let mut strings = Strings::default();
    let mut message = Message::default();
    strings.index("");
    for (kind, unit) in [("inuse_objects", "count"), ("inuse_space", "bytes")] {
        let (kind, unit) = (strings.index(kind), strings.index(unit));
        message.bytes(1, &Message::of([(1, kind), (2, unit)]).0);
    }
    for (calls, amount) in profile.stacks.iter().filter(|(_, amount)| **amount != Amount::default())
    {
        let mut sample = Message::of(calls.iter().map(|&call| (1, u64::from(call) + 1)));
        sample.number(2, amount.allocations as u64);
        sample.number(2, amount.bytes as u64);
        message.bytes(2, &sample.0);
    }
    // One mapping that says it has its names, so that pprof looks for no binary.
    message.bytes(3, &Message::of([(1, 1), (7, 1), (8, 1), (9, 1), (10, 1)]).0);
    for (id, call) in (1..).zip(&profile.calls) {
        let mut location = Message::of([(1, id), (2, 1)]);
        location.bytes(4, &Message::of([(1, id), (2, call.line.unwrap_or(0).into())]).0);
        message.bytes(4, &location.0);
        let name = strings.index(&call.name);
        let file = strings.index(call.file.as_deref().unwrap_or_default());
        message.bytes(5, &Message::of([(1, id), (2, name), (4, file)]).0);
    }
    message.0.extend(strings.table.0);
    write_gzip(&message.0, out)
}

#[derive(Default)]
struct Strings<'a> {
    indexes: HashMap<&'a str, u64>,
    table: Message,
}

impl<'a> Strings<'a> {
    fn index(&mut self, text: &'a str) -> u64 {
        let next = self.indexes.len() as u64;
        *self.indexes.entry(text).or_insert_with(|| {
            self.table.bytes(6, Plain(text).to_string().as_bytes());
            next
        })
    }
}

/// An encoded protocol buffer.
#[derive(Default)]
struct Message(Vec<u8>);

impl Message {
    fn of(numbers: impl IntoIterator<Item = (u8, u64)>) -> Self {
        let mut message = Self::default();
        numbers.into_iter().for_each(|(field, value)| message.number(field, value));
        message
    }

    fn number(&mut self, field: u8, value: u64) {
        self.0.push(field << 3);
        self.varint(value);
    }

    fn bytes(&mut self, field: u8, bytes: &[u8]) {
        self.0.push(field << 3 | 2);
        self.varint(bytes.len() as u64);
        self.0.extend(bytes);
    }

    fn varint(&mut self, mut value: u64) {
        while value >= 0x80 {
            self.0.push(value as u8 | 0x80);
            value >>= 7;
        }
        self.0.push(value as u8);
    }
}

/// RFC 1952, with no name and no time.
fn write_gzip(bytes: &[u8], out: &mut dyn Write) -> io::Result<()> {
    out.write_all(&[0x1f, 0x8b, 8, 0, 0, 0, 0, 0, 0, 0xff])?;
    out.write_all(&miniz_oxide::deflate::compress_to_vec(bytes, 6))?;
    out.write_all(&crc32fast::hash(bytes).to_le_bytes())?;
    out.write_all(&(bytes.len() as u32).to_le_bytes())
}
