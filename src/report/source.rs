//! Lines of source code, where the file is at hand.

use std::fs::{self, File};
use std::io::Read;
use std::path::Path;

use super::{Frame, Report};

const LARGEST_FILE: u64 = 4 << 20;
const LONGEST_LINE: usize = 200;
/// A dump from elsewhere names any file it likes, and reports get pasted in public.
const EXTENSIONS: [&str; 19] = [
    "rs", "c", "h", "cc", "cpp", "cxx", "hh", "hpp", "m", "mm", "s", "zig", "go", "swift", "erl",
    "hrl", "ex", "exs", "lean",
];

/// Sets `source` on the frame that the summary leads with, unless the report has it already.
pub(super) fn fill(report: &mut Report) {
    let Some(thread) = report.threads.iter_mut().find(|thread| thread.crashed) else { return };
    let Some(lead) = super::lead_index(&thread.frames) else { return };
    let frame = &mut thread.frames[lead];
    if frame.source.is_some() {
        return;
    }
    frame.source = around(frame, 0).pop().map(|(_, text)| text);

    let module = report.modules.iter().find(|module| Some(&module.name) == frame.module.as_ref());
    let modified = |path: &str| fs::metadata(path).and_then(|file| file.modified()).ok();
    if let (Some(_), Some(file), Some(module)) = (&frame.source, &frame.file, module)
        && modified(&module.path).is_some_and(|built| modified(file) > Some(built))
    {
        let name = &module.name;
        report
            .missing
            .push(format!("the source as it was compiled: {file} is newer than {name}").into());
    }
}

/// The frame's line and up to `context` lines on each side, with their numbers.
pub(super) fn around(frame: &Frame, context: u32) -> Vec<(u32, String)> {
    let (Some(file), Some(line @ 1..)) = (&frame.file, frame.line) else { return Vec::new() };
    let bytes = read(Path::new(file)).unwrap_or_default();
    let text = String::from_utf8_lossy(&bytes);
    let near = (1u32..).zip(text.lines()).filter(|(number, _)| number.abs_diff(line) <= context);
    let tidy =
        |text: &str| text.trim_end().replace('\t', "    ").chars().take(LONGEST_LINE).collect();
    near.map(|(number, text)| (number, tidy(text))).collect()
}

fn read(path: &Path) -> Option<Vec<u8>> {
    // A relative path would be found in whichever project is the working directory.
    let path = fs::canonicalize(Some(path).filter(|path| path.is_absolute())?).ok()?;
    let extension = path.extension()?;
    let metadata = fs::metadata(&path).ok()?;
    let is_source = EXTENSIONS.iter().any(|known| extension.eq_ignore_ascii_case(known));
    (is_source && metadata.is_file() && metadata.len() <= LARGEST_FILE).then_some(())?;
    let mut bytes = Vec::new();
    File::open(path).ok()?.take(LARGEST_FILE).read_to_end(&mut bytes).ok()?;
    Some(bytes)
}

#[cfg(all(test, unix))]
mod tests {
    use super::*;

    fn line_two(path: &Path) -> Vec<(u32, String)> {
        let file = Some(path.display().to_string());
        around(&Frame { file, line: Some(2), ..Frame::default() }, 0)
    }

    #[test]
    fn only_regular_source_files_are_read() {
        let dir = harness::tempdir().unwrap();
        let path = |name| dir.path().join(name);
        for name in ["lib.rs", "secrets.env"] {
            fs::write(path(name), b"one\r\n\ttwo \xff\r\n").unwrap();
        }
        std::os::unix::fs::symlink(path("secrets.env"), path("link.rs")).unwrap();
        harness::build::succeed(std::process::Command::new("mkfifo").arg(path("pipe.rs")));
        File::create(path("huge.rs")).unwrap().set_len(LARGEST_FILE + 1).unwrap();

        assert_eq!(line_two(&path("lib.rs")), [(2, "    two \u{fffd}".to_owned())]);
        for name in ["secrets.env", "link.rs", "pipe.rs", "huge.rs", "absent.rs"] {
            assert_eq!(line_two(&path(name)), [], "{name}");
        }
        assert_eq!(line_two(Path::new("src/lib.rs")), []);
    }
}
