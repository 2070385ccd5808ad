"""The services' own code, as judges of what `lastgasp send` delivers. Each prints JSON.

    services.py relay EVENT     the event, as Sentry's Relay normalizes it
    services.py otlp REQUEST    the request, as OpenTelemetry's classes decode it
    services.py bugsink         serves TLS on loopback until its input ends, then lists its issues
"""

import json
import os
import ssl
import sys
import threading
from importlib import import_module
from pathlib import Path
from wsgiref.simple_server import make_server

BUGSINK_SETTINGS = """
from bugsink.settings.default import *
SECRET_KEY = "for this test only"
SNAPPEA = {"TASK_ALWAYS_EAGER": True}
EMAIL_BACKEND = "django.core.mail.backends.dummy.EmailBackend"
BUGSINK = {"PHONEHOME": False, "VALIDATE_ON_DIGEST": "strict", "INGEST_STORE_BASE_DIR": "ingest"}
DATABASES["default"]["OPTIONS"]["query_timeout"] = 100
"""


def relay(file: str) -> object:
    normalizer = import_module("sentry_relay.processing").StoreNormalizer(enable_trimming=True)
    return normalizer.normalize_event(raw_event=Path(file).read_bytes())


def otlp(file: str) -> object:
    logs = import_module("opentelemetry.proto.collector.logs.v1.logs_service_pb2")
    request = logs.ExportLogsServiceRequest.FromString(Path(file).read_bytes())
    return import_module("google.protobuf.json_format").MessageToDict(request)


def bugsink() -> object:
    Path("bugsink_conf.py").write_text(BUGSINK_SETTINGS)
    sys.path.insert(0, os.getcwd())
    os.environ["DJANGO_SETTINGS_MODULE"] = "bugsink_conf"
    application = import_module("bugsink.wsgi").application
    import_module("django.core.management").call_command("migrate", verbosity=0)
    project = import_module("projects.models").Project.objects.create(name="shop")

    server = make_server("127.0.0.1", 0, application)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain("certificate.pem", "key.pem")
    server.socket = tls.wrap_socket(server.socket, server_side=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    dsn = f"https://{project.sentry_key.hex}@127.0.0.1:{server.server_port}/{project.id}"
    Path("dsn.part").write_text(dsn)
    Path("dsn.part").rename("dsn")
    sys.stdin.read()

    issues = import_module("issues.models").Issue.objects.order_by("digest_order")
    return [
        {"title": issue.title(), "events": [it.get_parsed_data() for it in issue.event_set.all()]}
        for issue in issues
    ]


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["relay", file]:
            print(json.dumps(relay(file)))
        case ["otlp", file]:
            print(json.dumps(otlp(file)))
        case ["bugsink"]:
            print(json.dumps(bugsink()))
        case _:
            sys.exit(__doc__)
