import Lake
open Lake DSL System

/-!
Finds lastgasp's plugin, and leaves it where the module `Lastgasp` looks. Nothing here may fail a build, or
change the trace of a module. It keeps to functions that Lean and Lake have had since 4.20.
-/

def hasModuleSystem : Bool := Lean.version.major > 4 || Lean.version.minor ≥ 27
def sourceDir : FilePath := if hasModuleSystem then "." else "older"

package lastgasp where
  description := "Crash reports with Lean call stacks, from `lake build` and the editor"
  license := "MIT OR Apache-2.0"
  extraDepTargets := #[`plugin]

@[default_target] lean_lib Lastgasp where
  srcDir := sourceDir

def libraryName : String := s!"liblastgasp_plugin.{if Platform.isOSX then "dylib" else "so"}"

def fail (cause : String) : IO α := throw (.userError cause)

/-- Fails with the program's first error, or else its first line. -/
def runTool (args : IO.Process.SpawnArgs) : IO Unit := do
  let result ← IO.Process.output args
  if result.exitCode == 0 then return
  let lines := (result.stderr ++ result.stdout).splitOn "\n" |>.filter (!·.isEmpty)
  let line := lines.find? (·.startsWith "error") <|> lines.head?
  fail (line.getD s!"{args.cmd} ended with status {result.exitCode}")

/-- `--wfail` and `--iofail` fail a build for what a job logs or prints. Another thread's output is not the job's. -/
def say (message : String) : IO Unit := do
  discard <| IO.wait (← IO.asTask (IO.eprintln s!"lastgasp: {message}") .dedicated)

def setting (name : String) : IO (Option String) := return (← IO.getEnv name).filter (!·.isEmpty)

def readOrEmpty (file : FilePath) : IO String := try IO.FS.readFile file catch _ => pure ""

/--
The processor and the system, as archives and bundles name them, if lastgasp runs here. `Platform.target` is
empty in some builds of Lean.
-/
def platform? : IO (Option (String × String)) := do
  if Platform.isWindows then return none
  let words := (← IO.Process.run { cmd := "uname", args := #["-sm"] }).splitOn "\n" |>.headD "" |>.splitOn " "
  let cpus := [("x86_64", "x86_64"), ("aarch64", "aarch64"), ("arm64", "aarch64")]
  let some cpu := cpus.lookup words.getLast! | return none
  if Platform.isOSX then return (cpu, "apple-darwin")
  unless words.contains "Linux" do return none
  let isMusl := ((← readOrEmpty "/proc/self/maps").splitOn "/ld-musl-").length > 1
  return (cpu, if isMusl then "linux-musl" else "linux-gnu")

/-- Changes when one of the files does. -/
def fingerprint (files : Array FilePath) : IO UInt64 :=
  files.foldlM (init := 0) fun sum file => do
    let .ok data ← file.metadata.toBaseIO | return sum
    return sum + hash (file.toString, data.byteSize, reprStr data.modified)

/-- A place that may give the library. -/
structure Origin where
  name : String
  inputs : Array FilePath
  /-- Returns the library's path, and may use the empty directory that it is given. -/
  get : FilePath → IO FilePath

def fromFile (name : String) (file : FilePath) : Origin :=
  { name, inputs := #[file], get := fun _ => pure file }

/-- `named` is an archive, an unpacked one, or a directory of archives. -/
def fromArchive (named cpu system : String) : IO Origin := do
  let name := s!"LASTGASP_ARCHIVE ({named})"
  let path : FilePath := match named.splitOn "/", ← setting "HOME" with
    | "~" :: rest, some home => "/".intercalate (home :: rest)
    | _, _ => named
  if ← (path / libraryName).pathExists then return fromFile name (path / libraryName)
  let ending := s!"-{cpu}-{if Platform.isOSX then "" else "unknown-"}{system}.tar.gz"
  let mut archives := #[path]
  if ← path.isDir then
    let files := (← path.readDir).map (·.fileName)
    let ours := files.filter fun file => file.startsWith "lastgasp-" && file.endsWith ending
    archives := ours.map (path / FilePath.mk ·)
  let get (scratch : FilePath) : IO FilePath := do
    let [archive] := archives.toList
      | fail s!"it has no {libraryName}, and {archives.size} files named lastgasp-*{ending}"
    unless ← archive.pathExists do fail "there is no such file"
    let archive ← IO.FS.realPath archive
    runTool { cmd := "tar", args := #["-xzf", archive.toString, "--strip-components=1"], cwd := scratch }
    return scratch / libraryName
  return { name, inputs := archives, get }

def fromCargo? (repository buildDir : FilePath) : IO (Option Origin) := do
  unless ← (repository / "plugin" / "include" / "lastgasp.h").pathExists do return none
  let programs := SearchPath.parse ((← setting "PATH").getD "") |>.map (· / "cargo")
  let some cargo ← programs.findM? (·.pathExists) | return none
  let get _ := do
    say "building the plugin with Cargo, which takes some minutes, once"
    let output := (← IO.currentDir) / ((← setting "CARGO_TARGET_DIR").map FilePath.mk).getD (buildDir / "cargo")
    let dynamicMusl := "target.'cfg(target_env=\"musl\")'.rustflags=['-Ctarget-feature=-crt-static']"
    let args := #["build", "--release", "--locked", "--package=lastgasp-plugin", "--color=never",
      "--config", dynamicMusl, "--target-dir", output.toString]
    runTool { cmd := cargo.toString, args, cwd := repository }
    return output / "release" / libraryName
  let sources := (← (repository / "src").walkDir) ++ (← (repository / "plugin" / "src").walkDir)
  return some { name := "Cargo", inputs := sources.push (repository / "Cargo.lock"), get }

/-- Loads the library as the module will, in a `lean` that may die of it. Only then is it moved into `dir`. -/
def install (origin : Origin) (lean source dir : FilePath) : IO Unit := do
  let scratch := dir / s!"new-{← IO.Process.getPID}"
  let (library, trial) := (scratch / "trial" / libraryName, scratch / "Trial.lean")
  IO.FS.createDirAll (scratch / "trial")
  try
    let found ← origin.get scratch
    unless ← found.pathExists do fail s!"it has no {libraryName}"
    IO.FS.writeBinFile library (← IO.FS.readBinFile found)
    IO.FS.writeFile trial s!"{← IO.FS.readFile source}\n#eval load {library.toString.quote}\n"
    let env := #[("LASTGASP_DISABLE", some "1"), ("LEAN_PATH", none)]
    try runTool { cmd := lean.toString, args := #[trial.toString], env, cwd := scratch }
    catch error => fail s!"the library does not load: {((toString error).splitOn "error: ").getLast!}"
    IO.FS.rename library (dir / libraryName)
  finally
    IO.FS.removeDirAll scratch

/-- Says each message once. -/
def warnOnce (dir : FilePath) (message : String) : IO Unit := do
  let record := dir / s!"said-{hash message}"
  unless ← record.pathExists do
    IO.FS.writeFile record message
    say message

def provide (root buildDir lean dir : FilePath) : IO Unit := do
  let some (cpu, system) ← platform?
    | warnOnce dir "no crash reports: it runs only on Linux and macOS, on x86_64 and aarch64"
  let bundled := root / s!"{cpu}-{system}" / libraryName
  let mut origins := if ← bundled.pathExists then #[fromFile "the bundled library" bundled] else #[]
  if let some named ← setting "LASTGASP_ARCHIVE" then
    origins := origins.push (← fromArchive named cpu system)
  let installed ← if ← (dir / libraryName).pathExists then readOrEmpty (dir / "origin") else pure ""
  -- An editor often lacks the terminal's variables. That is no reason to compile a library that is here.
  if installed.isEmpty || installed.startsWith "Cargo" then
    origins := origins ++ (← fromCargo? (root / ".." / "..") buildDir).toArray
  for origin in origins do
    let id := s!"{origin.name} {cpu}-{system} {← fingerprint origin.inputs}"
    if id == installed then return
    let failure := dir / s!"failed-{hash id}"
    if ← failure.pathExists then continue
    try
      install origin lean (root / sourceDir / "Lastgasp.lean") dir
      return ← IO.FS.writeFile (dir / "origin") id
    catch error =>
      IO.FS.writeFile failure (toString error)
      say s!"cannot use {origin.name}: {error}"
  if installed.isEmpty then
    warnOnce dir "no crash reports, for want of the plugin. Set LASTGASP_ARCHIVE to a built archive, or \
      install Cargo and require lastgasp's repository. `lake clean lastgasp` forgets what has failed."

target plugin pkg : Unit := Job.async do
  let disabled := ["1", "true", "yes", "on"].contains ((← setting "LASTGASP_DISABLE").getD "").toLower
  if disabled || (← getNoBuild) then return
  let lean ← getLean
  let attempt : IO Unit := do
    let here ← IO.currentDir
    let dir := here / pkg.leanLibDir / "Lastgasp.plugin"
    IO.FS.createDirAll dir
    try provide (here / pkg.dir) pkg.buildDir lean dir
    catch error => warnOnce dir s!"cannot look for the plugin: {error}"
  discard attempt.toBaseIO
