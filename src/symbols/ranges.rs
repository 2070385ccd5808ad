//! Address ranges that may overlap, searched by address.

use std::ops::Range;

struct Entry {
    range: Range<u64>,
    /// The highest end among this entry and those before it, which bounds a backward search.
    reach: u64,
    value: usize,
}

/// Maps ranges to indexes or offsets.
#[derive(Default)]
pub(super) struct RangeMap(Vec<Entry>);

impl RangeMap {
    /// Call [`Self::sort`] before the next search.
    pub fn insert(&mut self, range: Range<u64>, value: usize) {
        if !range.is_empty() {
            self.0.push(Entry { range, reach: 0, value });
        }
    }

    #[cfg(feature = "cli")]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    #[inline(never)]
    pub fn sort(&mut self) {
        self.0.sort_unstable_by_key(|entry| (entry.range.start, !entry.value));
        let mut reach = 0;
        for entry in &mut self.0 {
            reach = entry.range.end.max(reach);
            entry.reach = reach;
        }
    }

    /// The values of the ranges that hold `address`: the latest start first, then the lowest value.
    pub fn at(&self, address: u64) -> impl Iterator<Item = usize> {
        self.holding(address).map(|(_, value)| value)
    }

    /// The same, each with the start of its range.
    pub fn holding(&self, address: u64) -> impl Iterator<Item = (u64, usize)> {
        let after = self.0.partition_point(|entry| entry.range.start <= address);
        let near = self.0[..after].iter().rev().take_while(move |entry| entry.reach > address);
        near.filter(move |entry| entry.range.end > address)
            .map(|entry| (entry.range.start, entry.value))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finds_what_a_linear_search_finds() {
        let mut random = harness::Random(8);
        let mut range = || {
            let start = random.below(500) as u64;
            start..start + random.below(40) as u64
        };
        let ranges: Vec<_> = (0..60).map(|_| range()).collect();
        let mut map = RangeMap::default();
        ranges.iter().enumerate().for_each(|(index, range)| map.insert(range.clone(), index));
        map.sort();
        for address in 0..550 {
            let mut expected: Vec<_> = (0..60).filter(|&i| ranges[i].contains(&address)).collect();
            expected.sort_by_key(|&index| !ranges[index].start);
            assert_eq!(map.at(address).collect::<Vec<_>>(), expected);
        }
    }
}
