//! Delivery to Sentry, and to servers that speak its protocol.

use sentry_types::Dsn;
use sentry_types::protocol::v7::{Attachment, AttachmentType, Envelope};

use super::http::{CLIENT, Endpoint, Response};
use super::{Crash, Service, Unsent, sentry_event, variable};
use crate::cli::locate::Source;
use crate::cli::{Context, Failure, Result, input, warn};
use crate::report::store::DUMP;

const LARGEST_DUMP: u64 = 100 << 20;

pub(super) struct Sentry {
    endpoint: Endpoint,
    attach_dump: bool,
}

impl Sentry {
    pub fn new(typed: Option<String>, attach_dump: bool) -> Result<Self> {
        let source = if typed.is_some() { "the value of --sentry" } else { "SENTRY_DSN" };
        let dsn = typed.or_else(|| variable("SENTRY_DSN"));
        let dsn =
            dsn.ok_or_else(|| Failure::new("no DSN: set SENTRY_DSN, or give --sentry one"))?;
        let dsn: Dsn = dsn.trim().parse().map_err(|error| {
            Failure::new(format!("{source} is not a DSN such as https://KEY@HOST/PROJECT: {error}"))
        })?;
        let mut endpoint = Endpoint::new(dsn.envelope_api_url(), "application/x-sentry-envelope");
        endpoint.set("header", &format!("X-Sentry-Auth: {}", dsn.to_auth(Some(CLIENT))));
        endpoint.secrets.add(dsn.public_key());
        endpoint.secrets.add(dsn.secret_key().unwrap_or_default());
        Ok(Self { endpoint, attach_dump })
    }
}

impl Service for Sentry {
    fn endpoint(&self) -> &Endpoint {
        &self.endpoint
    }

    fn encode(&self, crash: &Crash) -> Result<Vec<u8>> {
        let mut envelope = Envelope::from(sentry_event::of(crash));
        if let Some(dump) = self.attach_dump.then(|| dump_of(crash)) {
            match dump {
                Ok(dump) => envelope.add_item(dump),
                Err(Failure::Failed(cause)) => warn(format_args!("{cause}; no dump is attached")),
                Err(other) => return Err(other),
            }
        }
        let mut body = Vec::new();
        envelope.to_writer(&mut body).about(&crash.path)?;
        Ok(body)
    }

    fn judge(&self, response: &Response) -> Result<(), Unsent> {
        let answer = String::from_utf8_lossy(&response.body);
        // How Bugsink takes a second try, when its answer to the first was lost.
        if response.status == 400 && answer.contains("Event already exists") {
            return Ok(());
        }
        self.endpoint.judge(response, response.header("x-sentry-error").unwrap_or(&answer))?;
        let limits = response.header("x-sentry-rate-limits").unwrap_or_default();
        if self.attach_dump && limits.contains("attachment") {
            warn(format_args!(
                "{} limits attachments, and may drop the dump",
                self.endpoint.name()
            ));
        }
        Ok(())
    }
}

fn dump_of(crash: &Crash) -> Result<Attachment> {
    let file = match Source::of(&crash.path)? {
        Source::Dir(dir) => dir.join(DUMP),
        Source::Dump(file) => file,
        Source::Json(file) | Source::Core(file) => return Err("not a minidump").about(&file),
    };
    let buffer = input::read(&file, LARGEST_DUMP).about(&file)?;
    // In another user's directory it could be a link to any file.
    if !buffer.starts_with(b"MDMP") {
        return Err("not a minidump").about(&file);
    }
    Ok(Attachment {
        buffer,
        filename: DUMP.to_owned(),
        content_type: None,
        // Given `Minidump`, Sentry replaces the stacks with its own, which lack Erlang and Lean.
        ty: Some(AttachmentType::Attachment),
    })
}
