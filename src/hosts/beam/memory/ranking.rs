//! The largest few of many things, and sums over things of one origin, in bounded memory.

use crate::process::Address;

const MOST_GROUPS: usize = 2048;
pub(super) const SAMPLES: usize = 7;

/// Largest first.
pub(super) struct Largest<T> {
    pub items: Vec<(u64, T)>,
    room: usize,
}

impl<T> Largest<T> {
    pub fn new(room: usize) -> Self {
        Self { items: Vec::new(), room }
    }

    pub fn offer(&mut self, size: u64, item: T) {
        if self.items.get(self.room - 1).is_none_or(|(least, _)| size > *least) {
            self.items.truncate(self.room - 1);
            self.items
                .insert(self.items.partition_point(|(other, _)| *other >= size), (size, item));
        }
    }
}

/// Two words that name a group, and one that may divide it.
pub(super) type Key = [u64; 3];

#[derive(Clone, Copy, Default)]
pub(super) struct Group {
    pub key: Key,
    pub members: u64,
    pub bytes: u64,
    pub in_use: u64,
    /// The processes of members drawn at random.
    pub samples: [Address; SAMPLES],
}

/// Sorted by key.
#[derive(Default)]
pub(super) struct Groups(pub Vec<Group>);

impl Groups {
    pub fn add(&mut self, key: Key, [bytes, in_use]: [u64; 2], process: Address) {
        let Some(group) = self.of(key) else { return };
        group.members += 1;
        (group.bytes, group.in_use) =
            (group.bytes.saturating_add(bytes), group.in_use.saturating_add(in_use));
        // Reservoir sampling, with a hash for chance.
        let drawn = match group.members as usize {
            members @ ..=SAMPLES => members - 1,
            members => {
                ((process.0 ^ group.members).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) as usize
                    % members
            }
        };
        group.samples.get_mut(drawn).into_iter().for_each(|sample| *sample = process);
    }

    /// Takes out a member that is listed by itself.
    pub fn remove(&mut self, key: Key, [bytes, in_use]: [u64; 2]) {
        let Some(group) = self.of(key) else { return };
        group.members = group.members.saturating_sub(1);
        (group.bytes, group.in_use) =
            (group.bytes.saturating_sub(bytes), group.in_use.saturating_sub(in_use));
    }

    /// Once half of the room is taken, new groups are not divided.
    fn of(&mut self, key: Key) -> Option<&mut Group> {
        let place = match self.0.binary_search_by_key(&key, |group| group.key) {
            Ok(place) => place,
            Err(_) if self.0.len() >= MOST_GROUPS / 2 && key[2] != 0 => {
                return self.of([key[0], key[1], 0]);
            }
            Err(_) if self.0.len() == MOST_GROUPS => return None,
            Err(place) => {
                self.0.insert(place, Group { key, ..Group::default() });
                place
            }
        };
        self.0.get_mut(place)
    }
}
