//! Installs the handler that the features choose, as its documentation advises.
//!
//! A handler's second process is the program that `SUBJECT_HELPER` names, started with `IS_HELPER` set.

pub use chosen::*;

#[cfg(not(any(feature = "lastgasp", feature = "minidumper", feature = "datadog")))]
mod chosen {
    pub fn install() {}
}

#[cfg(feature = "lastgasp")]
mod chosen {
    pub fn install() {
        lastgasp::init().expect("init");
    }
}

/// A server starts with the process, is allowed to trace it, and writes the dump on request.
#[cfg(feature = "minidumper")]
mod chosen {
    use std::fs::File;
    use std::path::PathBuf;
    use std::process::Command;
    use std::time::Duration;

    use crash_handler::{CrashEventResult, CrashHandler, make_crash_event};
    use minidumper::{Client, LoopAction, MinidumpBinary, Server, ServerHandler, SocketName};

    const SOCKET: &str = "minidumper.socket";

    pub fn install() {
        let helper = std::env::var_os("SUBJECT_HELPER").expect("a helper");
        let server = Command::new(helper).env("IS_HELPER", "1").spawn().expect("a server").id();
        let client = loop {
            match Client::with_name(SocketName::path(SOCKET)) {
                Ok(client) => break client,
                Err(_) => std::thread::sleep(Duration::from_micros(100)),
            }
        };
        // SAFETY: `request_dump` is made for a signal handler.
        let on_crash = unsafe {
            make_crash_event(move |context| {
                CrashEventResult::Handled(client.request_dump(context).is_ok())
            })
        };
        let handler = CrashHandler::attach(on_crash).expect("a handler");
        handler.set_ptracer(Some(server));
        std::mem::forget(handler);
    }

    #[allow(dead_code, reason = "the NIF is never the helper")]
    pub fn help() {
        let mut server = Server::with_name(SocketName::path(SOCKET)).expect("a socket");
        server.run(Box::new(ToFile), &false.into(), None).expect("a dump");
    }

    struct ToFile;

    impl ServerHandler for ToFile {
        fn create_minidump_file(&self) -> std::io::Result<(File, PathBuf)> {
            Ok((File::create("crash.dmp")?, "crash.dmp".into()))
        }

        fn on_minidump_created(&self, _: Result<MinidumpBinary, minidumper::Error>) -> LoopAction {
            LoopAction::Exit
        }

        fn on_message(&self, _: u32, _: Vec<u8>) {}
    }
}

/// The handler starts a receiver, which names the frames and writes the report to a file.
#[cfg(feature = "datadog")]
mod chosen {
    use libdd_crashtracker::{
        CrashtrackerConfiguration, CrashtrackerReceiverConfig, Metadata, StacktraceCollection,
    };

    pub fn install() {
        let here = std::env::current_dir().expect("a directory");
        let config = CrashtrackerConfiguration::builder()
            .create_alt_stack(true)
            .use_alt_stack(true)
            .resolve_frames(StacktraceCollection::EnabledWithSymbolsInReceiver)
            .demangle_names(true)
            .endpoint_url(&format!("file://{}/crash.json", here.display()));
        // Until it has read its endpoint, the receiver would send its own log to a local agent.
        let no_agent = format!("unix://{}/no-agent", here.display());
        let environment =
            vec![("IS_HELPER".into(), "1".into()), ("DD_TRACE_AGENT_URL".into(), no_agent)];
        let helper = std::env::var("SUBJECT_HELPER").expect("a helper");
        let receiver = CrashtrackerReceiverConfig::new(vec![], environment, helper, None, None);
        let metadata = Metadata::new("subject".into(), "0".into(), "native".into(), vec![]);
        libdd_crashtracker::init(
            config.build().expect("settings"),
            receiver.expect("a receiver"),
            metadata,
        )
        .expect("init");
    }

    #[allow(dead_code, reason = "the NIF is never the helper")]
    pub fn help() {
        libdd_crashtracker::receiver_entry_point_stdin().expect("a report");
    }
}
