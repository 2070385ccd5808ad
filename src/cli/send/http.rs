//! One POST, and what its answer means.
//!
//! As for debuginfod, `curl` makes the request, so that the machine's certificates and proxies apply.
//! It gets the address and the headers on standard input, where `ps` does not show them.

use std::ffi::OsString;
use std::fs;
use std::io::{self, Read, Write};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use url::{Position, Url};
use uuid::Uuid;

use super::Unsent;
use super::secrets::Secrets;
use crate::report::shortened;

pub(super) const CLIENT: &str = concat!("lastgasp/", env!("CARGO_PKG_VERSION"));
/// A server that asks for a longer wait is left for a later run.
const LONGEST_WAIT_SECONDS: u64 = 10;
const RETRIES: usize = 2;
const LONGEST_ANSWER: u64 = 64 << 10;
/// An exit status in curl's manual.
const TIMED_OUT: i32 = 28;

pub(super) struct Endpoint {
    url: Url,
    /// The lines of curl's configuration.
    settings: String,
    pub secrets: Secrets,
}

pub(super) struct Response {
    pub status: u16,
    headers: String,
    pub body: Vec<u8>,
}

impl Endpoint {
    pub fn new(url: Url, content_type: &str) -> Self {
        let mut secrets = Secrets::default();
        secrets.add(url.username());
        secrets.add(url.password().unwrap_or_default());
        url.query_pairs().for_each(|(_, value)| secrets.add(&value));
        let mut endpoint = Self { url: url.clone(), settings: String::new(), secrets };
        endpoint.set("url", url.as_str());
        endpoint.set("user-agent", CLIENT);
        endpoint.set("header", &format!("Content-Type: {content_type}"));
        // Or curl would wait for a go-ahead that some servers never give.
        endpoint.set("header", "Expect:");
        endpoint
    }

    /// Sets one of curl's long options.
    pub fn set(&mut self, option: &str, value: &str) {
        let value = value.replace('\\', r"\\").replace('"', r#"\""#).replace('\n', r"\n");
        self.settings += &format!("{option} = \"{value}\"\n");
    }

    /// The part of the address that may be printed.
    pub fn name(&self) -> String {
        self.url.origin().ascii_serialization()
    }

    /// Tells destinations apart. A new key does not make a new one.
    pub fn digest(&self) -> String {
        let place = &self.url[Position::BeforeHost..Position::AfterPath];
        format!("{:016x}", Uuid::new_v5(&Uuid::NAMESPACE_URL, place.as_bytes()).as_u64_pair().1)
    }

    /// Tries again if the server asks for a short wait. An error names the cause.
    pub fn post(&self, body: &[u8], timeout: Duration) -> Result<Response, String> {
        let unusable = |error| format!("{}: {error}", std::env::temp_dir().display());
        let mut request = tempfile::NamedTempFile::new().map_err(unusable)?;
        request.write_all(body).map_err(unusable)?;
        let mut retries = 0..RETRIES;
        loop {
            let headers = tempfile::NamedTempFile::new().map_err(unusable)?;
            let response = self.curl(request.path(), headers.path(), timeout)?;
            let is_busy = matches!(response.status, 429 | 502..=504);
            match response.retry_after() {
                Some(wait @ ..=LONGEST_WAIT_SECONDS) if is_busy && retries.next().is_some() => {
                    std::thread::sleep(Duration::from_secs(wait));
                }
                _ => return Ok(response),
            }
        }
    }

    fn curl(&self, request: &Path, headers: &Path, timeout: Duration) -> Result<Response, String> {
        let mut data = OsString::from("@");
        data.push(request);
        let mut curl = Command::new("curl");
        // Without ~/.curlrc, which could have it print the key, or follow a redirect with it.
        curl.args(["--disable", "--silent", "--show-error", "--globoff", "--config", "-"]);
        curl.args(["--max-time", &format!("{:.3}", timeout.as_secs_f64().clamp(0.001, 1e6))]);
        curl.arg("--data-binary").arg(data).arg("--dump-header").arg(headers);
        curl.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut body = Vec::new();
        let done = curl.spawn().and_then(|mut child| {
            // If this fails, curl has ended and says why.
            child.stdin.take().map(|mut input| input.write_all(self.settings.as_bytes()));
            if let Some(mut answer) = child.stdout.take() {
                answer.by_ref().take(LONGEST_ANSWER).read_to_end(&mut body)?;
                io::copy(&mut answer, &mut io::sink())?;
            }
            child.wait_with_output()
        });
        let done =
            done.map_err(|error| format!("sending needs `curl`, which could not be run: {error}"))?;
        let (server, headers) = (self.name(), fs::read(headers).unwrap_or_default());
        let said = String::from_utf8_lossy(&done.stderr);
        let said = said.lines().next().map_or(done.status.to_string(), str::to_owned);
        match (done.status.code(), Response::parse(&String::from_utf8_lossy(&headers), body)) {
            (Some(0), Some(response)) => Ok(response),
            // A server may hang up on a request that it has refused.
            (_, Some(response)) if response.status >= 400 => Ok(response),
            (Some(TIMED_OUT), _) => Err(format!("{server} timed out after {timeout:?}")),
            _ if self.url.port() == Some(4317) => Err(format!(
                "cannot reach {server}: {said}; 4317 is for gRPC, and OTLP/HTTP has 4318"
            )),
            _ => Err(format!("cannot reach {server}: {said}")),
        }
    }

    /// What the status says. `reason` is the server's own, in whatever form its protocol has.
    pub fn judge(&self, response: &Response, reason: &str) -> Result<(), Unsent> {
        let is_page = response.body.trim_ascii_start().starts_with(b"<");
        let cause = |what: &str| {
            let reason = if is_page { String::new() } else { self.quote(reason) };
            format!("{} {what} (HTTP {}){reason}", self.name(), response.status)
        };
        let wait = response.retry_after().map(|wait| format!("; try again in {wait} s"));
        let wait = wait.unwrap_or_default();
        Err(match response.status {
            // A login page, or an application that answers every path.
            200..300 if is_page => {
                Unsent::All(cause("answered with a web page; check the address"))
            }
            200..300 => return Ok(()),
            300..400 => {
                let target = response.header("location").and_then(|to| self.url.join(to).ok());
                let target = target.map(|url| url.origin().ascii_serialization());
                let target = target.unwrap_or_else(|| "another address".to_owned());
                Unsent::All(cause(&format!("redirects to {target}, and no redirect is followed")))
            }
            401 | 403 => Unsent::All(cause("refused the credentials")),
            404 | 405 => Unsent::All(cause("has no such endpoint or project")),
            429 => Unsent::All(cause("is rate limiting") + &wait),
            413 => Unsent::This(cause("refused it as too large")),
            400 | 422 => Unsent::This(cause("refused it")),
            500 => Unsent::This(cause("failed on it")),
            501.. => Unsent::All(cause("is unavailable") + &wait),
            _ => Unsent::All(cause("refused the request")),
        })
    }

    /// The server's words, as the end of a message.
    pub fn quote(&self, words: &str) -> String {
        // Hidden first, since a key that is cut in two would not be found.
        let words = self.secrets.hide(words).split_whitespace().collect::<Vec<_>>().join(" ");
        if words.is_empty() { words } else { format!(": {}", shortened(&words, 300)) }
    }
}

impl Response {
    /// A proxy's answer may come ahead of the server's.
    fn parse(headers: &str, body: Vec<u8>) -> Option<Self> {
        let headers = headers.replace('\r', "");
        let last = headers.split("\n\n").filter(|block| block.starts_with("HTTP/")).last()?;
        let status = last.split_whitespace().nth(1)?.parse().ok()?;
        Some(Self { status, headers: last.to_owned(), body })
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        let mut fields = self.headers.lines().filter_map(|line| line.split_once(':'));
        fields.find(|(field, _)| field.eq_ignore_ascii_case(name)).map(|(_, value)| value.trim())
    }

    /// In seconds. The header has those, or a date.
    fn retry_after(&self) -> Option<u64> {
        use time::OffsetDateTime;
        use time::format_description::well_known::Rfc2822;
        let value = self.header("retry-after")?;
        let until =
            || Some(OffsetDateTime::parse(value, &Rfc2822).ok()? - OffsetDateTime::now_utc());
        let seconds = value.parse().ok().or_else(|| Some(until()?.as_seconds_f64()))?;
        Some(seconds.ceil() as u64)
    }
}
