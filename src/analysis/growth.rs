//! How much each holder grew since an earlier report of the same run.

use serde::Deserialize;

use crate::report::{Fact, HOLDERS_OF_A_KIND, Holder, MemoryFacts, MemorySample, SMALLEST_HOLDER};

/// In milliseconds. A collection that was seen earlier than this says nothing of the present.
const LONGEST_COLLECTION: u64 = 2000;

/// The little of a `report.json` that is needed. The library is smaller for not reading the rest.
#[derive(Deserialize)]
struct Earlier {
    memory: EarlierMemory,
    #[serde(default)]
    threads: Vec<EarlierThread>,
}

#[derive(Deserialize)]
struct EarlierThread {
    crashed: bool,
    #[serde(default)]
    facts: Vec<Fact>,
}

#[derive(Deserialize)]
struct EarlierMemory {
    resident: std::collections::BTreeMap<String, u64>,
    holders: Vec<EarlierHolder>,
    compared_with: Option<MemorySample>,
}

#[derive(Deserialize)]
struct EarlierHolder {
    kind: String,
    name: String,
    id: String,
    bytes: u64,
    in_use: u64,
    grew: Option<i64>,
    #[serde(default)]
    collecting: bool,
}

impl EarlierHolder {
    fn is(&self, holder: &Holder) -> bool {
        self.kind == holder.kind && self.id == holder.id
    }
}

/// `json` was written `age` milliseconds ago. If it was itself compared with an earlier report, growth is
/// counted from that one, since a longer span shows a slow leak better.
pub(crate) fn compare(now: &mut MemoryFacts, json: &[u8], age: u64) -> Option<()> {
    let Earlier { memory: EarlierMemory { resident, holders, compared_with }, threads } =
        serde_json::from_slice(json).ok()?;
    let mut facts = threads.iter().filter(|thread| thread.crashed).flat_map(|it| &it.facts);
    now.earlier_nif = facts.find(|fact| fact.name == "nif").map(|fact| fact.value.clone());
    let held = MemoryFacts { resident, ..MemoryFacts::default() }.held();
    let first = compared_with.unwrap_or(MemorySample { milliseconds_before: 0, bytes: held });
    let milliseconds_before = first.milliseconds_before.saturating_add(age);
    now.compared_with = Some(MemorySample { milliseconds_before, ..first });
    let is_gone = |then: &&EarlierHolder| !now.holders.iter().any(|it| then.is(it));
    let gone: Vec<_> = holders.iter().filter(is_gone).collect();
    for holder in &mut now.holders {
        holder.grew = Some(growth(holder, &holders, &gone));
        holder.collecting |=
            age < LONGEST_COLLECTION && holders.iter().any(|it| it.collecting && it.is(holder));
    }
    Some(())
}

fn growth(holder: &Holder, earlier: &[EarlierHolder], gone: &[&EarlierHolder]) -> i64 {
    let alike = || earlier.iter().filter(|it| it.kind == holder.kind);
    let change = |from: u64| (holder.in_use as i64).saturating_sub(from as i64);
    // A cache is rebuilt under its name, and a process's heap may count as its mailbox at times.
    let became_it = |it: &&EarlierHolder| {
        it.id == holder.id || (it.kind == holder.kind && it.name == holder.name)
    };
    let same = earlier.iter().find(|it| it.is(holder));
    if let Some(same) = same.or_else(|| gone.iter().copied().find(became_it)) {
        return change(same.in_use).saturating_add(same.grew.unwrap_or(0));
    }
    // It was smaller than all that were listed, by an unknown amount.
    let least_listed =
        alike().map(|it| it.bytes).min().filter(|_| alike().count() >= HOLDERS_OF_A_KIND);
    change(least_listed.unwrap_or(SMALLEST_HOLDER)).max(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn look(sizes: &[(&str, u64)], earlier: Option<&MemoryFacts>) -> MemoryFacts {
        let holders = sizes.iter().map(|&(id, mib)| Holder::whole("ets", id, mib << 20));
        let mut now = MemoryFacts { holders: holders.collect(), ..MemoryFacts::default() };
        let json = serde_json::to_vec(&serde_json::json!({ "memory": earlier })).unwrap();
        compare(&mut now, &json, 500);
        now
    }

    fn mib_grown(memory: &MemoryFacts) -> Vec<Option<i64>> {
        memory.holders.iter().map(|holder| holder.grew.map(|grew| grew >> 20)).collect()
    }

    #[test]
    fn growth_is_counted_from_the_first_look() {
        let first = look(&[("cache", 90), ("leak", 10)], None);
        assert_eq!((mib_grown(&first), &first.compared_with), (vec![None, None], &None));
        let second = look(&[("cache", 90), ("leak", 30)], Some(&first));
        let third = look(&[("cache", 88), ("leak", 45), ("new", 9)], Some(&second));
        assert_eq!(mib_grown(&third), [Some(-2), Some(35), Some(8)]);
        assert_eq!(third.compared_with.unwrap().milliseconds_before, 1000);
    }

    #[test]
    fn the_marked_threads_nif_is_remembered() {
        let thread = |crashed, nif| serde_json::json!({ "crashed": crashed, "facts": [{ "name": "nif", "value": nif }] });
        let threads = [thread(false, "m:other/0"), thread(true, "m:marked/0")];
        let json = serde_json::json!({ "memory": look(&[("a", 9)], None), "threads": threads });
        let mut now = MemoryFacts::default();
        compare(&mut now, json.to_string().as_bytes(), 500);
        assert_eq!(now.earlier_nif.as_deref(), Some("m:marked/0"));
    }

    #[test]
    fn a_table_that_was_built_anew_has_not_grown() {
        let mut first = look(&[("cache", 90)], None);
        first.holders[0].id = "at another address".into();
        assert_eq!(mib_grown(&look(&[("cache", 91)], Some(&first))), [Some(1)]);
    }

    #[test]
    fn a_holder_that_only_joins_the_list_has_not_grown_from_nothing() {
        let first = look(&["a", "b", "c", "d", "e", "f", "g", "h"].map(|id| (id, 20)), None);
        assert_eq!(mib_grown(&look(&[("i", 21)], Some(&first))), [Some(1)]);
    }
}
