//! Limits as containers, systemd and old kernels lay them out, on trees made by hand.

use std::fs;

use super::Subject;
use crate::handler::kernel_files::{FixedPath, stat_field};
use crate::handler::limits::{Limits, Reading};
use crate::process::Mapping;

const MIB: u64 = 1 << 20;
const V2_MOUNT: &str = "30 1 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw,nsdelegate\n";

struct Tree(harness::TempDir);

impl Tree {
    /// A machine of 8 GiB, half of it available.
    fn new(cgroup: &str, mountinfo: &str) -> Self {
        let tree = Self(harness::tempdir().unwrap());
        tree.write("proc/1/cgroup", cgroup).write("proc/1/mountinfo", mountinfo).swap(0, 0);
        tree
    }

    fn write(&self, path: &str, text: impl ToString) -> &Self {
        let path = self.0.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text.to_string()).unwrap();
        self
    }

    fn swap(&self, total: u64, free: u64) -> &Self {
        let (total, free) = (total << 10, free << 10);
        let memory = "MemTotal: 8388608 kB\nMemAvailable: 4194304 kB\n";
        let commit = "CommitLimit: 4194304 kB\nCommitted_AS: 4000000 kB\n";
        self.write(
            "proc/meminfo",
            format!("{memory}SwapTotal: {total} kB\nSwapFree: {free} kB\n{commit}"),
        )
    }

    fn v2(&self, name: &str, max: u64, anon: u64, cache: u64) -> &Self {
        let (anon, cache) = (anon * MIB, cache * MIB);
        let file = |file| format!("sys/fs/cgroup/{name}/memory.{file}");
        self.write(&file("max"), max * MIB).write(&file("current"), anon + cache);
        self.write(&file("stat"), format!("anon_thp 1\nanon {anon}\ninactive_file {cache}\n"))
    }

    fn paths(&self) -> (FixedPath, FixedPath) {
        let root = FixedPath::new(self.0.path().as_os_str().as_encoded_bytes());
        (root, root.with("/proc/1"))
    }

    fn limits(&self) -> Limits {
        let (root, process) = self.paths();
        Limits::at(root, process)
    }

    fn subject(&self) -> Subject {
        let (root, process) = self.paths();
        Subject::at(root, process)
    }
}

/// Each limit as "name limit/headroom", in MiB.
fn survey(limits: &mut Limits) -> Vec<String> {
    let readings = limits.survey().into_iter().enumerate();
    let line = |(scope, reading): (usize, Option<Reading>)| {
        let Reading { limit, headroom, .. } = reading?;
        Some(format!("{} {}/{}", limits.name(scope), limit / MIB, headroom / MIB))
    };
    readings.filter_map(line).collect()
}

#[test]
fn limited_ancestors_are_found_and_cache_is_not_counted() {
    let tree = Tree::new("0::/pod/app/worker\n", V2_MOUNT);
    tree.v2("pod", 1024, 900, 100).v2("pod/app/worker", 512, 100, 400);
    tree.write("sys/fs/cgroup/pod/app/memory.max", "max\n");
    let expected = [
        "the machine's memory 8192/4096",
        "cgroup /pod/app/worker 512/412",
        "cgroup /pod 1024/124",
    ];
    assert_eq!(survey(&mut tree.limits()), expected);
    assert_eq!(tree.subject().nearest_killing_limit().unwrap().name, "cgroup /pod");
}

#[test]
fn swap_counts_as_far_as_the_cgroup_may_use_it() {
    let tree = Tree::new("0::/pod/app\n", V2_MOUNT);
    tree.v2("pod/app", 256, 200, 0).swap(1024, 1000);
    assert_eq!(
        survey(&mut tree.limits()),
        ["the machine's memory 9216/5096", "cgroup /pod/app 1256/1056"]
    );
    tree.write("sys/fs/cgroup/pod/memory.swap.max", 64 * MIB);
    tree.write("sys/fs/cgroup/pod/memory.swap.current", 24 * MIB);
    assert_eq!(survey(&mut tree.limits())[1..], ["cgroup /pod/app 296/96"]);
    tree.write("proc/sys/vm/swappiness", 0);
    assert_eq!(survey(&mut tree.limits())[1..], ["cgroup /pod/app 256/56"]);
}

#[test]
fn a_container_with_its_own_namespace_sees_its_limit_at_the_top() {
    let overlay = format!("1 0 0:1 / / rw - overlay overlay lowerdir={}\n", "x".repeat(9000));
    let tree = Tree::new("0::/\n", &(overlay + V2_MOUNT));
    tree.v2(".", 256, 56, 0);
    assert_eq!(survey(&mut tree.limits())[1..], ["cgroup / 256/200"]);
}

#[test]
fn version_1_wins_on_a_hybrid_system_and_tells_of_hidden_ancestors() {
    let mounts = "40 1 0:3 /docker/ab /cg\\040roup ro - cgroup cgroup rw,cpu,memory\n";
    let tree = Tree::new("0::/\n4:cpu,memory:/docker/ab\n", &(V2_MOUNT.to_owned() + mounts));
    let (limit, both, rss) = (512 * MIB, 600 * MIB, 100 * MIB);
    let limits = format!("hierarchical_memory_limit {limit}\nhierarchical_memsw_limit {both}\n");
    tree.write("cg roup/memory.stat", format!("{limits}total_rss {rss}\ntotal_shmem {MIB}\n"));
    tree.write("cg roup/memory.usage_in_bytes", limit);
    assert_eq!(survey(&mut tree.limits())[1..], ["cgroup /docker/ab 512/411"]);
    assert_eq!(survey(&mut tree.swap(4096, 4096).limits())[1..], ["cgroup /docker/ab 600/499"]);
}

#[test]
fn a_new_limit_and_a_move_are_noticed() {
    let tree = Tree::new("0::/a\n", V2_MOUNT);
    let mut limits = tree.limits();
    assert_eq!(survey(&mut limits).len(), 1);
    tree.v2("a", 256, 6, 0).v2("b", 128, 8, 0);
    assert!(!limits.refresh());
    assert_eq!(survey(&mut limits)[1..], ["cgroup /a 256/250"]);
    tree.write("proc/1/cgroup", "0::/b\n");
    assert!(limits.refresh());
    assert_eq!(survey(&mut limits)[1..], ["cgroup /b 128/120"]);
}

#[test]
fn a_cgroup_out_of_sight_leaves_the_machine() {
    let elsewhere = "30 1 0:26 /app /sys/fs/cgroup rw - cgroup2 cgroup2 rw\n";
    let too_long = format!("0::/{}\n", "x".repeat(990));
    let cases =
        [("0::/apple\n", elsewhere), ("0::/../x\n", V2_MOUNT), (&too_long, V2_MOUNT), ("", "")];
    for (cgroup, mounts) in cases {
        let tree = Tree::new(cgroup, mounts);
        tree.v2(".", 256, 0, 0);
        assert_eq!(survey(&mut tree.limits()), ["the machine's memory 8192/4096"], "{cgroup}");
    }
}

#[test]
fn the_limit_that_refuses_is_the_one_with_least_room() {
    let tree = Tree::new("", "");
    let name = |mappings| tree.subject().refusing_limit(mappings).unwrap().name;
    tree.write("proc/1/status", "VmSize:\t 900000 kB\nVmData:\t 100000 kB\n");
    tree.write("proc/sys/vm/max_map_count", 65530);
    assert_eq!(name(9), "the machine's memory");
    assert_eq!(name(65531), "vm.max_map_count (65530 mappings)");
    tree.write("proc/sys/vm/overcommit_memory", 2);
    assert!(name(9).contains("overcommit_memory = 2"));
    let limits =
        |data| format!("Max data size  {data}  unlimited\nMax address space  1000000000  1\n");
    tree.write("proc/1/limits", limits("unlimited"));
    assert_eq!(name(9), "RLIMIT_AS (ulimit -v)");
    tree.write("proc/1/limits", limits("110000000"));
    assert_eq!(name(9), "RLIMIT_DATA (ulimit -d)");
}

#[test]
fn damaged_text_gives_less_and_never_a_panic() {
    let mapping = "1000-2000 rw-p 00000000 fe:00 1    /a b\n";
    let smaps = format!("{mapping}Rss: 4 kB\n");
    let files = [
        ("proc/1/cgroup", "0::/a\n4:cpu,memory:/a\n"),
        ("proc/1/mountinfo", &format!("{V2_MOUNT}4 1 0:3 /a /c\\040g ro - cgroup cgroup memory\n")),
        ("proc/1/status", "VmSize:\t 9 kB\nVmRSS:\t 8 kB\nRssAnon:\t 7 kB\n"),
        ("proc/1/limits", "Max address space  1000000000  1\n"),
        ("proc/1/smaps", &smaps),
        (
            "proc/meminfo",
            "MemTotal: 9 kB\nMemAvailable: 8 kB\nSwapTotal: 7 kB\nSwapFree: 6 kB\nAnonPages: 1 kB\n",
        ),
        ("sys/fs/cgroup/a/memory.max", "900\n"),
        ("sys/fs/cgroup/a/memory.current", "800\n"),
        ("sys/fs/cgroup/a/memory.swap.current", "70\n"),
        ("sys/fs/cgroup/a/memory.stat", "anon 600\ninactive_file 50\n"),
        ("c g/memory.usage_in_bytes", "800\n"),
        ("c g/memory.stat", "hierarchical_memory_limit 900\ntotal_rss 600\ntotal_swap 70\n"),
        ("proc/1/cgroup", "0::/a\n"),
    ];
    let (tree, mut cgroups) = (Tree::new("", ""), 0);
    files.iter().for_each(|(path, _)| _ = tree.write(path, ""));
    harness::fuzz(200, |random| {
        // The later of the two `cgroup` files is written over the earlier, or left out.
        for (path, text) in files.iter().take(files.len() - random.below(2)) {
            let garbled = (random.below(4) == 0).then(|| random.garble(text.as_bytes()));
            harness::rewrite(
                &tree.0.path().join(path),
                garbled.as_deref().unwrap_or(text.as_bytes()),
            );
        }
        cgroups += survey(&mut tree.limits()).len() / 2;
        let mappings = Vec::from_iter(Mapping::parse(&random.garble(mapping.as_bytes())));
        let subject = tree.subject();
        subject.describe(&mappings, true, &mut Default::default());
        subject.refusing_limit(1);
        subject.nearest_killing_limit();
        let stat = random.garble(b"7 (a) b) S 1 7");
        assert!(stat_field(&stat, 3).is_none_or(|state| !state.contains([' ', ')'])));
    });
    assert!(cgroups > 0, "no cgroup was ever found");
}
