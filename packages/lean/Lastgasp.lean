module

/-!
Importing this module starts lastgasp in `lean`. It declares nothing public.

It imports nothing of `Lean.*`, since an executable that does is linked with the whole compiler. So the three
functions of `Lean.LoadDynlib` are declared again here. `export` tells the interpreter their symbols.
-/

namespace Lastgasp

meta opaque Handle : NonemptyType.{0}

@[extern "lean_dynlib_load", export lean_dynlib_load]
meta opaque openLibrary (path : @& System.FilePath) : IO Handle.type

@[extern "lean_dynlib_get", export lean_dynlib_get]
meta opaque findSymbol (library : @& Handle.type) (name : @& String) : Option Handle.type

@[extern "lean_dynlib_symbol_run_as_init", export lean_dynlib_symbol_run_as_init]
meta opaque runInitializer (library symbol : @& Handle.type) : IO Unit

meta def load (path : System.FilePath) : IO Unit := do
  -- Lean would unload a library that nothing refers to.
  let library ← unsafe Runtime.markPersistent (← openLibrary path)
  let some symbol := findSymbol library "initialize_lastgasp_plugin"
    | throw (.userError "it is not lastgasp's plugin")
  runInitializer library symbol

/-- The lakefile leaves the plugin beside this module's `.olean`, or has said why it could not. -/
meta def start : IO Unit := do
  unless (← IO.appPath).fileName == some "lean" do return
  let name := if System.Platform.isOSX then "liblastgasp_plugin.dylib" else "liblastgasp_plugin.so"
  for dir in System.SearchPath.parse ((← IO.getEnv "LEAN_PATH").getD "") do
    let path := dir / "Lastgasp.plugin" / name
    if ← path.pathExists then return ← load (← IO.FS.realPath path)

meta initialize try start catch _ => pure ()
