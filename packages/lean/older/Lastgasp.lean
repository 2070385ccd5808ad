import Lean.LoadDynlib

/-! `../Lastgasp.lean`, for releases of Lean from before the module system. -/

namespace Lastgasp

private def load (path : System.FilePath) : IO Unit := Lean.loadPlugin path

private def start : IO Unit := do
  unless (← IO.appPath).fileName == some "lean" do return
  let name := if System.Platform.isOSX then "liblastgasp_plugin.dylib" else "liblastgasp_plugin.so"
  for dir in System.SearchPath.parse ((← IO.getEnv "LEAN_PATH").getD "") do
    let path := dir / "Lastgasp.plugin" / name
    if ← path.pathExists then return ← load path

initialize try start catch _ => pure ()
