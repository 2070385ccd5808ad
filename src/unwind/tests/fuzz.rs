//! Seeded random damage to registers, stacks and tables. A panic or a hang is the failure.

use std::fs;
use std::ops::Range;

use harness::{Random, fuzz};
use object::{Object, ObjectSection};

use super::recording::{Recording, Sample};
use super::stacks;
use super::tables::STEPPED;
use crate::symbols::Symbolizer;
use crate::unwind::{FoundBy, Stack};

fn assert_well_formed(stack: &Stack, sample: &Sample) {
    assert!(stack.frames.len() <= 5200);
    assert_eq!(stack.frames[0].pc, sample.registers.pc());
    assert_eq!(stack.frames[0].found_by, FoundBy::Registers);
    assert!(stack.frames.iter().all(|frame| frame.repeat > 0));
}

/// Pure noise stops a walk at once, so most values are ones that lead it on.
fn tempting_word(random: &mut Random, recording: &Recording, sample: &Sample) -> u64 {
    let (other, module) = (random.pick(&recording.samples), random.pick(&recording.modules));
    match random.below(8) {
        0 => random.word(),
        1 => (random.below(64) as u64).wrapping_sub(32),
        2 => module.base.0 + random.word() % module.size,
        3 | 4 => sample.stack_start.0 + 8 * random.below(sample.stack.len() / 8) as u64,
        _ => random.pick(&other.truth).0,
    }
}

#[test]
fn random_registers_and_stacks() {
    let with_signals = stacks::recordings().map(|recording| {
        let samples = vec![recording.sample("signals").clone(), recording.sample("twins").clone()];
        Recording { samples, ..recording.clone() }
    });
    let recordings = STEPPED.iter().map(|stepped| stepped.eh_frame.clone()).chain(with_signals);
    for recording in recordings {
        let mut guesses = 0;
        recording.unwinding(|walker| {
            fuzz(300, |random| {
                let original = random.pick(&recording.samples);
                let mut sample = original.clone();
                let rarity = 1 << random.below(6);
                for value in &mut sample.registers.values {
                    if random.below(2 * rarity) == 0 {
                        *value = tempting_word(random, &recording, original);
                    }
                }
                for word in sample.stack.chunks_exact_mut(8).take(2048) {
                    if random.below(rarity) == 0 {
                        let value = tempting_word(random, &recording, original);
                        word.copy_from_slice(&value.to_le_bytes());
                    }
                }
                let stack = walker.walk(&sample);
                assert_well_formed(&stack, &sample);
                guesses += stack.frames.iter().filter(|frame| frame.found_by.is_guess()).count();
            });
        });
        assert!(guesses > 0, "the damage never reached the guessing code");
    }
}

/// The unwind tables of a file, and the headers that lead to them.
fn targets(file: &[u8]) -> Vec<Range<usize>> {
    let parsed = object::File::parse(file).unwrap();
    let tables = parsed.sections().filter(|it| it.name().is_ok_and(|name| name.contains("_frame")));
    let tables = tables.filter_map(|it| it.file_range()).filter(|&(_, size)| size > 8);
    let tables: Vec<_> = tables.map(|(at, size)| at as usize..(at + size) as usize).collect();
    let section_headers = u64::from_le_bytes(file[40..48].try_into().unwrap()) as usize;
    [&tables[..], &tables, &tables, &[0..512, section_headers..file.len()]].concat()
}

fn mutate(random: &mut Random, bytes: &mut [u8]) {
    /// Restores, remembered states, expressions that loop or read, and extreme numbers.
    const SNIPPETS: [&[u8]; 10] = [
        &[0x06, 34],
        &[0x06, 0xff, 0x7f],
        &[0x0a; 40],
        &[0x0b],
        &[0x2d],
        &[0x0e, 0],
        &[0x0f, 3, 0x2f, 0xfd, 0xff],
        &[0x16, 16, 2, 0x80, 0],
        &[0x09, 30, 19],
        &[0x13, 0x80, 0x80, 0x80, 0x80, 0x80, 0x80, 0x80, 0x80, 0x80, 0x7f],
    ];
    if random.below(3) > 0 {
        return random.damage(bytes);
    }
    let at = random.below(bytes.len());
    bytes[at..].iter_mut().zip(*random.pick(&SNIPPETS)).for_each(|(old, new)| *old = *new);
}

#[test]
fn mutated_tables() {
    let scratch = harness::tempdir().unwrap();
    let path = scratch.path().join("mutated.so");
    for original in
        STEPPED.iter().flat_map(|it| [&it.eh_frame, &it.no_search_table, &it.debug_frame])
    {
        let mut recording = Recording { samples: Vec::new(), ..original.clone() };
        let index = recording.modules.iter().position(|it| it.name().starts_with("cases")).unwrap();
        let module = &mut recording.modules[index];
        let file = fs::read(&module.path).unwrap();
        let (targets, range) = (targets(&file), module.range());
        module.mapped_file = Some(path.clone());
        let inside = |sample: &&Sample| range.contains(&sample.registers.pc());
        let samples: Vec<_> = original.samples.iter().filter(inside).collect();
        let (files, mut changed) = (Symbolizer::new(Vec::new()), 0);
        fuzz(100, |random| {
            let mut mutated = file.clone();
            for _ in 0..1 << random.below(6) {
                let target = random.pick(&targets).clone();
                mutate(random, &mut mutated[target]);
            }
            harness::rewrite(&path, mutated);
            // The other modules' files stay open; a new name makes this one be read again.
            recording.modules[index].path = random.word().to_string().into();
            recording.unwinding_with(&files, |walker| {
                for _ in 0..8 {
                    let sample = *random.pick(&samples);
                    let stack = walker.walk(sample);
                    assert_well_formed(&stack, sample);
                    changed += usize::from(stack.frames.len() != sample.truth.len());
                }
            });
        });
        assert!(changed > 0, "no mutation had any effect");
    }
}
