//! Exports the host's spans over OTLP, as the standard `OTEL_` variables ask.

use std::collections::HashMap;
use std::sync::OnceLock;
use std::time::Duration;

use opentelemetry::propagation::TextMapPropagator;
use opentelemetry::trace::{FutureExt, TracerProvider};
use opentelemetry_otlp::SpanExporter;
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::trace::SdkTracerProvider;
use tracing::{Level, Subscriber};
use tracing_subscriber::Layer;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::registry::LookupSpan;

/// A collector that is down must not keep the program from exiting.
const FLUSH_DEADLINE: Duration = Duration::from_secs(5);

static PROVIDER: OnceLock<SdkTracerProvider> = OnceLock::new();

/// `None` unless the environment asks for traces. Call it outside the runtime.
pub(crate) fn layer<S>() -> anyhow::Result<Option<impl Layer<S>>>
where
    S: Subscriber + for<'span> LookupSpan<'span>,
{
    if !is_wanted()? {
        return Ok(None);
    }
    let exporter = SpanExporter::builder().with_http().build()?;
    let provider = SdkTracerProvider::builder().with_resource(resource());
    let provider = PROVIDER.get_or_init(|| provider.with_batch_exporter(exporter).build());
    let layer = tracing_opentelemetry::layer()
        .with_tracer(provider.tracer("scopetree"))
        .with_location(false)
        .with_threads(false)
        .with_target(false)
        .with_tracked_inactivity(false);
    // Log lines may quote a prompt or an output, so only these spans leave the machine.
    Ok(Some(layer.with_filter(Targets::new().with_target("scopetree_host::trace", Level::INFO))))
}

/// The variables that may hold the collector's token, if this program is using them.
pub(crate) fn secrets() -> &'static [&'static str] {
    let headers = &["OTEL_EXPORTER_OTLP_HEADERS", "OTEL_EXPORTER_OTLP_TRACES_HEADERS"];
    if PROVIDER.get().is_some() { headers } else { &[] }
}

pub(crate) fn wants_content() -> bool {
    is_true("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT")
}

/// Runs `work` under the span that the program's caller has named in `TRACEPARENT`.
pub(crate) fn under_caller<F: Future>(work: F) -> impl Future<Output = F::Output> {
    let header = |name: &str| Some((name.to_lowercase(), variable(name)?));
    let headers: HashMap<_, _> =
        ["TRACEPARENT", "TRACESTATE"].into_iter().flat_map(header).collect();
    work.with_context(TraceContextPropagator::new().extract(&headers))
}

/// Sends the last spans. Call it once the host has closed.
pub(crate) fn flush() {
    if let Some(Err(error)) = PROVIDER.get().map(|it| it.shutdown_with_timeout(FLUSH_DEADLINE)) {
        tracing::warn!("the last spans were not exported: {error}");
    }
}

fn is_wanted() -> anyhow::Result<bool> {
    let either = |key| {
        variable(&format!("OTEL_EXPORTER_OTLP_TRACES_{key}"))
            .or_else(|| variable(&format!("OTEL_EXPORTER_OTLP_{key}")))
    };
    let is_asked_for = match variable("OTEL_TRACES_EXPORTER") {
        Some(names) => names.split(',').any(|name| name.trim().eq_ignore_ascii_case("otlp")),
        None => either("ENDPOINT").is_some(),
    };
    match either("PROTOCOL") {
        _ if !is_asked_for || is_true("OTEL_SDK_DISABLED") => Ok(false),
        Some(other) if other != "http/protobuf" => {
            anyhow::bail!("the OTLP protocol {other:?} is not supported; use http/protobuf")
        }
        _ => Ok(true),
    }
}

fn resource() -> Resource {
    let has_name = variable("OTEL_SERVICE_NAME").is_some()
        || variable("OTEL_RESOURCE_ATTRIBUTES").is_some_and(|list| list.contains("service.name="));
    let resource = Resource::builder();
    if has_name { resource.build() } else { resource.with_service_name("scopetree").build() }
}

fn is_true(name: &str) -> bool {
    variable(name).is_some_and(|value| value.eq_ignore_ascii_case("true"))
}

fn variable(name: &str) -> Option<String> {
    Some(std::env::var(name).ok()?.trim().to_owned()).filter(|value| !value.is_empty())
}
