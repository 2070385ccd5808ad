//! Delivery to OpenTelemetry: one log record for each report, over OTLP/HTTP in protobuf.

use std::collections::BTreeMap;
use std::time::{SystemTime, UNIX_EPOCH};

use opentelemetry_proto::tonic::collector::logs::v1::{
    ExportLogsServiceRequest, ExportLogsServiceResponse,
};
use opentelemetry_proto::tonic::common::v1::any_value::Value;
use opentelemetry_proto::tonic::common::v1::{
    AnyValue, ArrayValue, InstrumentationScope, KeyValue,
};
use opentelemetry_proto::tonic::logs::v1::{LogRecord, ResourceLogs, ScopeLogs, SeverityNumber};
use opentelemetry_proto::tonic::resource::v1::Resource;
use prost::Message;
use url::Url;

use super::crash::{Crash, Severity};
use super::http::{Endpoint, Response};
use super::{Service, Unsent, variable};
use crate::cli::{Failure, Result};
use crate::report::{fact_value, shortened};

const LOGS_PATH: &str = "/v1/logs";
const LONGEST_TEXT: usize = 32_000;
const LONGEST_NOTE: usize = 1_000;
/// Of annotations, breadcrumbs and the like. Back ends commonly refuse over 128 attributes.
const MOST_NOTES: usize = 40;

pub(super) struct Otlp {
    endpoint: Endpoint,
    resource: BTreeMap<String, String>,
}

/// The body of a refusal, `google.rpc.Status`.
#[derive(Message)]
struct Status {
    #[prost(string, tag = "2")]
    message: String,
}

impl Otlp {
    pub fn new(typed: Option<String>) -> Result<Self> {
        let mut endpoint = Endpoint::new(url(typed)?, "application/x-protobuf");
        for (name, value) in pairs(setting("HEADERS"))? {
            let is_name =
                name.bytes().all(|byte| byte.is_ascii_graphic() && !b":@".contains(&byte));
            if !is_name || value.contains(char::is_control) {
                return Err(Failure::new(
                    "an OTLP header has a character that HTTP does not allow",
                ));
            }
            endpoint.set("header", &format!("{name}: {value}"));
            endpoint.secrets.add(&value);
        }
        let files =
            [("CERTIFICATE", "cacert"), ("CLIENT_CERTIFICATE", "cert"), ("CLIENT_KEY", "key")];
        for (name, option) in files {
            setting(name).inspect(|(_, file)| endpoint.set(option, file));
        }
        let mut resource = pairs(named("OTEL_RESOURCE_ATTRIBUTES".to_owned()))?;
        resource
            .extend(variable("OTEL_SERVICE_NAME").map(|name| ("service.name".to_owned(), name)));
        Ok(Self { endpoint, resource })
    }

    /// The process that crashed, and not this one.
    fn resource(&self, crash: &Crash) -> Resource {
        let (mut texts, process) = (self.resource.clone(), &crash.report.process);
        let program = crash.program().unwrap_or("unknown_service");
        texts.entry("service.name".to_owned()).or_insert_with(|| program.to_owned());
        texts.extend(
            process.executable.clone().map(|it| ("process.executable.path".to_owned(), it)),
        );
        texts.extend(
            crash.report.versions.get("os").map(|os| ("os.description".to_owned(), os.clone())),
        );
        let texts = texts.iter().map(|(key, value)| attribute(key, note(value)));
        let id =
            (process.id > 0).then(|| attribute("process.pid", Value::IntValue(process.id.into())));
        Resource { attributes: texts.chain(id).collect(), ..Default::default() }
    }
}

impl Service for Otlp {
    fn endpoint(&self) -> &Endpoint {
        &self.endpoint
    }

    fn encode(&self, crash: &Crash) -> Result<Vec<u8>> {
        let scope = InstrumentationScope {
            name: "lastgasp".to_owned(),
            version: env!("CARGO_PKG_VERSION").to_owned(),
            ..Default::default()
        };
        let logs = ScopeLogs {
            scope: Some(scope),
            log_records: vec![record(crash)],
            ..Default::default()
        };
        let resource = Some(self.resource(crash));
        let logs = ResourceLogs { resource, scope_logs: vec![logs], ..Default::default() };
        Ok(ExportLogsServiceRequest { resource_logs: vec![logs] }.encode_to_vec())
    }

    fn judge(&self, response: &Response) -> Result<(), Unsent> {
        let body = &response.body[..];
        let reason = Status::decode(body).map(|status| status.message);
        let reason = reason.unwrap_or_else(|_| String::from_utf8_lossy(body).into_owned());
        self.endpoint.judge(response, &reason)?;
        match ExportLogsServiceResponse::decode(body).ok().and_then(|it| it.partial_success) {
            Some(partial) if partial.rejected_log_records > 0 => {
                let reason = self.endpoint.quote(&partial.error_message);
                Err(Unsent::This(format!("{} rejected it{reason}", self.endpoint.name())))
            }
            _ => Ok(()),
        }
    }
}

fn record(crash: &Crash) -> LogRecord {
    let report = &crash.report;
    let text = |text: &str| Value::StringValue(shortened(text, LONGEST_TEXT));
    let list = |texts: Vec<String>| {
        let values = texts.iter().take(MOST_NOTES).map(|text| AnyValue { value: Some(note(text)) });
        Value::ArrayValue(ArrayValue { values: values.collect() })
    };
    let crumbs = &report.breadcrumbs[report.breadcrumbs.len().saturating_sub(MOST_NOTES)..];
    let crumbs = crumbs.iter().map(|crumb| format!("{} {}", crumb.time, crumb.message));
    let mut attributes = BTreeMap::from(
        [
            ("exception.type", text(report.kind.name())),
            ("exception.message", text(&report.message)),
            ("exception.stacktrace", text(&crash.stacks)),
            (
                if crash.is_fatal() { "app.crash.id" } else { "log.record.uid" },
                text(&crash.id.to_string()),
            ),
            ("lastgasp.breadcrumbs", list(crumbs.collect())),
            ("lastgasp.missing", list(report.missing.iter().map(ToString::to_string).collect())),
        ]
        .map(|(key, value)| (key.to_owned(), value)),
    );
    attributes.extend(crash.labels().map(|(key, value)| (key.to_owned(), note(&value))));
    for (key, value) in report.annotations.iter().take(MOST_NOTES) {
        attributes.insert(format!("lastgasp.annotation.{key}"), note(value));
    }
    for host in &report.hosts {
        for fact in host.facts.iter().take(MOST_NOTES) {
            attributes
                .insert(format!("lastgasp.{}.{}", host.name, fact.name), note(&fact_value(fact)));
        }
    }
    if let Some(thread) = crash.blamed_thread() {
        attributes.insert("thread.id".to_owned(), Value::IntValue(thread.id as i64));
        attributes.extend(thread.name.as_ref().map(|name| ("thread.name".to_owned(), note(name))));
    }
    let severity = match crash.severity() {
        Severity::Fatal => SeverityNumber::Fatal,
        Severity::Error => SeverityNumber::Error,
        Severity::Warning => SeverityNumber::Warn,
        Severity::Info => SeverityNumber::Info,
    };
    let nanoseconds =
        |time: SystemTime| time.duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos() as u64;
    LogRecord {
        event_name: match crash.is_fatal() {
            true => "app.crash".to_owned(),
            false => format!("lastgasp.{}", report.kind.name()),
        },
        time_unix_nano: nanoseconds(crash.time),
        observed_time_unix_nano: nanoseconds(SystemTime::now()),
        severity_number: severity.into(),
        severity_text: severity.as_str_name().trim_start_matches("SEVERITY_NUMBER_").to_owned(),
        body: Some(AnyValue { value: Some(text(crash.head.trim_end())) }),
        attributes: attributes.into_iter().map(|(key, value)| attribute(&key, value)).collect(),
        ..Default::default()
    }
}

fn attribute(key: &str, value: Value) -> KeyValue {
    let (key, value) = (shortened(key, LONGEST_NOTE), Some(AnyValue { value: Some(value) }));
    KeyValue { key, value, ..Default::default() }
}

fn note(text: &str) -> Value {
    Value::StringValue(shortened(text, LONGEST_NOTE))
}

/// The endpoint for logs is taken as it is. Any other address gets their path, unless it has it.
fn url(typed: Option<String>) -> Result<Url> {
    let typed = typed.map(|url| ("the value of --otlp".to_owned(), url));
    let absent = || Failure::new("no URL: set OTEL_EXPORTER_OTLP_ENDPOINT, or give --otlp one");
    let (source, text) = typed.or_else(|| setting("ENDPOINT")).ok_or_else(absent)?;
    let url = Url::parse(&text).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
    let malformed = || Failure::new(format!("{source} is not a URL such as http://localhost:4318"));
    let mut url = url.ok_or_else(malformed)?;
    if !source.contains("_LOGS_") {
        let path = url.path().trim_end_matches('/').trim_end_matches(LOGS_PATH);
        url.set_path(&format!("{path}{LOGS_PATH}"));
    }
    Ok(url)
}

/// One of the exporter's variables, with its name. That for logs wins over the general one.
fn setting(name: &str) -> Option<(String, String)> {
    ["LOGS_", ""].iter().find_map(|signal| named(format!("OTEL_EXPORTER_OTLP_{signal}{name}")))
}

fn named(name: String) -> Option<(String, String)> {
    variable(&name).map(|value| (name, value))
}

/// A variable of the form `a=1,b=two%20words`.
fn pairs(variable: Option<(String, String)>) -> Result<BTreeMap<String, String>> {
    let (name, text) = variable.unwrap_or_default();
    let decoded = |text: &str| {
        percent_encoding::percent_decode_str(text.trim()).decode_utf8_lossy().into_owned()
    };
    let pair = |entry: &str| match entry.split_once('=') {
        Some((key, value)) if !key.trim().is_empty() => Ok((decoded(key), decoded(value))),
        _ => Err(Failure::new(format!("{name} is not a list such as a=1,b=2"))),
    };
    text.split(',').filter(|entry| !entry.trim().is_empty()).map(pair).collect()
}
