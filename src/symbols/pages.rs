//! Symbols by the page that they start in. One pass builds it, where sorting Lean's 220,000
//! symbols would take longer than the rest of a report.

const PAGE_BITS: u32 = 12;
const END: u32 = u32::MAX;

/// A hash table with chains of symbol numbers.
pub(super) struct PageIndex {
    first: Vec<u32>,
    next: Vec<u32>,
    /// The chain of the few symbols that are longer than a page.
    first_long: u32,
}

impl PageIndex {
    /// From the start and size of each symbol.
    pub fn new(extents: impl ExactSizeIterator<Item = (u64, u64)>) -> Self {
        let chains = (extents.len() / 4).next_power_of_two().max(2);
        let (mut first, mut first_long) = (vec![END; chains], END);
        let next = extents.enumerate().map(|(number, (start, size))| {
            let slot = (start >> PAGE_BITS) as usize & (chains - 1);
            let head = if size >> PAGE_BITS == 0 { &mut first[slot] } else { &mut first_long };
            std::mem::replace(head, number as u32)
        });
        let next = next.collect();
        Self { first, next, first_long }
    }

    /// The number of every symbol that holds `address`, among others.
    pub fn near(&self, address: u64) -> impl Iterator<Item = usize> {
        let page = (address >> PAGE_BITS) as usize;
        let chain_of = |page: usize| self.first[page & (self.first.len() - 1)];
        let link = |number: u32| (number != END).then_some(number as usize);
        let chains = [chain_of(page), chain_of(page.wrapping_sub(1)), self.first_long];
        chains.into_iter().flat_map(move |first| {
            std::iter::successors(link(first), move |&number| link(self.next[number]))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_symbol_that_holds_an_address_is_missed_or_given_twice() {
        let mut random = harness::Random(3);
        for count in [0, 1, 7, 400] {
            let mut extent = |_| (random.below(1 << 20) as u64, random.below(9000) as u64);
            let extents: Vec<_> = (0..count).map(&mut extent).collect();
            let index = PageIndex::new(extents.iter().copied());
            for address in (0..1 << 20).step_by(509) {
                let holds = |&number: &usize| {
                    u64::wrapping_sub(address, extents[number].0) < extents[number].1
                };
                let mut found: Vec<_> = index.near(address).filter(holds).collect();
                found.sort_unstable();
                assert_eq!(found, (0..count).filter(holds).collect::<Vec<_>>());
            }
        }
    }
}
