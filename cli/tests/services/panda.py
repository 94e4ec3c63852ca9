"""A fake of PanDA's API v1, with the real server's silent limits.

    panda.py STATE.json [FOLDER]

STATE is read for each request: {"tasks": [{"id", "user", "age" in days, "modified" minutes ago, "status",
"jobs", "running", "fail_every", "copies"}], "lost_job", "database_down"}. With FOLDER it speaks TLS, and
writes an authority, a grid proxy and a limited proxy there.
"""

import datetime
import json
import random
import re
import ssl
import subprocess
import sys
from pathlib import Path

from serving import serve

STARTED = datetime.datetime.now(datetime.UTC).replace(tzinfo=None, microsecond=0)
TOKEN, VO, CALLER = "id-token-sesame", "atlas.production", "Test Caller"
JOB_SPAN = 100_000


def ago(**length):
    return STARTED - datetime.timedelta(**length)


def stamp(time):
    return {"__datetime__": time.isoformat()}


def tasks(state):
    for spec in state["tasks"]:
        for copy in range(spec.get("copies", 1)):
            yield {"user": CALLER, "age": 1, "modified": 5, "jobs": 0, **spec, "id": spec["id"] + copy}


def details(task):
    return {
        "jediTaskID": task["id"],
        "taskName": f"mc.task.{task['id']}",
        "status": task.get("status", "running"),
        "userName": task["user"],
        "reqID": 7,
        "creationDate": stamp(ago(days=task["age"])),
        "modificationTime": stamp(ago(minutes=task["modified"])),
        "endTime": None,
        "ramCount": 2048,
        "nFilesFinished": task["jobs"],
        "errorDialog": "<A HREF='https://logs.example.org/1.log'>log</A> : no candidates",
        "raw_task_params": {"nEventsPerJob": 100},
    }


def job(state, number):
    task = next((task for task in tasks(state) if task["id"] == number // JOB_SPAN), None)
    index = number % JOB_SPAN
    if not task or index >= task["jobs"] or number == state.get("lost_job"):
        return None
    failed = index % task.get("fail_every", 10) == 0
    return {
        "PandaID": number,
        "jediTaskID": task["id"],
        "jobStatus": "running" if index in task.get("running", []) else "failed" if failed else "finished",
        "computingSite": "SITE_A",
        "creationTime": stamp(ago(hours=1)),
        "transExitCode": "0",
        "pilotErrorCode": 1305 if failed else 0,
        "pilotID": f"https://logs.example.org/{number}.out|PR|3.9",
        "Files": [],
    }


def job_ids(state, task_id):
    found = [task for task in tasks(state) if task["id"] == int(task_id) and not state.get("database_down")]
    # The older half of an old task's jobs has left the archive.
    indexes = [range(task["jobs"] // 2 if task["age"] > 90 else 0, task["jobs"]) for task in found]
    ids = [int(task_id) * JOB_SPAN + index for run in indexes for index in run]
    random.Random(1).shuffle(ids)
    return ids


def listing(state, since=None, filters="{}", n_tasks=500):
    since = max(
        datetime.datetime.strptime(since, "%Y-%m-%d %H:%M:%S") if since else ago(days=90), ago(days=90)
    )
    filters = json.loads(filters)
    patterns = {key: text for key, text in filters.items() if set(text) & set("^$*+?\\|()")}
    equal = {"userName": CALLER, **{key: text for key, text in filters.items() if key not in patterns}}
    found = [details(task) for task in tasks(state) if ago(minutes=task["modified"]) >= since]
    found = [task for task in found if all(task[key] == text for key, text in equal.items())]
    random.Random(1).shuffle(found)
    cut = found[: int(n_tasks)]
    return [task for task in cut if all(re.search(text, str(task[key])) for key, text in patterns.items())]


def descriptions(state, task_id, unsuccessful_only="false"):
    jobs = [job(state, number) for number in job_ids(state, task_id)]
    if unsuccessful_only.lower() in ("true", "1"):
        jobs = [one for one in jobs if one and one["jobStatus"] == "failed"]
    return [one for one in jobs[:5500] if one]


def sites(state, type="analysis"):
    specs = {"SITE_A": "analysis", "SITE_B": "production"}
    status = state.get("site_status", "online")
    return {
        name: {"sitename": name, "type": kind, "status": status, "coreCount": 8}
        for name, kind in specs.items()
        if type in ("all", kind)
    }


METHODS = {
    "task/get_detailed_info": lambda state, task_id: next(
        details(task) for task in tasks(state) if task["id"] == int(task_id)
    ),
    "task/get_tasks_detailed_info_since": listing,
    "task/get_job_ids": job_ids,
    "task/get_job_descriptions": descriptions,
    "job/get_description_incl_archive": lambda state, job_ids: [job(state, int(n)) for n in job_ids[:5500]],
    "metaconfig/get_site_specs": sites,
    "system/get_user_attributes": lambda state: {"user_dn_clean": CALLER},
}


def answer(request):
    def reply(success, message="", data=None):
        envelope = {"success": success, "message": message, "data": data}
        return 200, json.dumps(envelope) if request.headers["Accept"] == "application/json" else repr(
            envelope
        )

    name, bearer = request.route.removeprefix("/api/v1/"), request.headers["Authorization"]
    if len(request.requestline) > 8190:
        return 414, "<html>Request-URI Too Long</html>"
    if name not in METHODS:
        return 403, f"ERROR : {name} is forbidden"
    if bearer and (bearer, request.headers["Origin"]) != (f"Bearer {TOKEN}", VO):
        return 403, f"ERROR : Token authentication failed: {bearer}"
    peer = request.connection.getpeercert() if isinstance(request.connection, ssl.SSLSocket) else None
    if not bearer and (not peer or "limited" in str(peer["subject"])) and not name.startswith("metaconfig"):
        return reply(False, "SSL secure connection is required")
    arguments = {key: values if key == "job_ids" else values[0] for key, values in request.query.items()}
    try:
        state = json.loads(Path(sys.argv[1]).read_text())
        return reply(True, data=METHODS[name](state, **arguments, **json.loads(request.body or "{}")))
    except StopIteration:
        return reply(False, "Task not found or error retrieving task info")
    except (TypeError, ValueError) as error:
        return reply(False, f"Argument error: {error}")


def issue(folder, name, subject, issuer, *extensions):
    signer = ["-CA", f"{issuer}.crt", "-CAkey", f"{issuer}.key"] if issuer else []
    added = [word for extension in extensions for word in ("-addext", extension)]
    request = ["openssl", "req", "-x509", "-config", "/dev/null", "-nodes", "-days", "2", "-subj", subject]
    files = ["-newkey", "rsa:2048", "-keyout", f"{name}.key", "-out", f"{name}.crt"]
    subprocess.run([*request, *files, *signer, *added], cwd=folder, check=True, capture_output=True)


def grid_tls(folder):
    (folder / "authorities").mkdir(parents=True)
    leaf = ["basicConstraints=CA:false", "keyUsage=critical,digitalSignature,keyEncipherment"]
    issue(folder, "ca", "/CN=Grid CA", None, "basicConstraints=critical,CA:true", "keyUsage=keyCertSign")
    issue(folder, "host", "/CN=host", "ca", *leaf, "subjectAltName=IP:127.0.0.1")
    issue(folder, "user", f"/CN={CALLER}", "ca", *leaf)
    for name, last in [("proxy", "12345"), ("limited", "limited proxy")]:
        mark = "proxyCertInfo=critical,language:id-ppl-inheritAll"
        issue(folder, name, f"/CN={CALLER}/CN={last}", "user", *leaf, mark)
        parts = [folder / part for part in (f"{name}.crt", f"{name}.key", "user.crt")]
        (folder / f"{name}.pem").write_text("".join(part.read_text() for part in parts))
    (folder / "authorities/ca.pem").write_text((folder / "ca.crt").read_text())
    (folder / "authorities/ca.signing_policy").write_text("access_id_CA X509 '/CN=Grid CA'\n")
    subprocess.run(["openssl", "rehash", folder / "authorities"], check=True)
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=folder / "ca.crt")
    context.load_cert_chain(folder / "host.crt", folder / "host.key")
    context.verify_mode = ssl.CERT_OPTIONAL
    context.verify_flags |= ssl.VERIFY_ALLOW_PROXY_CERTS
    return context


if __name__ == "__main__":
    serve(answer, grid_tls(Path(sys.argv[2])) if len(sys.argv) > 2 else None)
