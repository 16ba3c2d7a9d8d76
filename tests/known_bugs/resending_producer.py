"""Enqueues an rq job through `Redis(host=...)`, where the preset uses `Redis.from_url`."""

import sys
from urllib.parse import urlsplit

from redis import Redis
from rq import Queue

url = urlsplit(sys.argv[1])
job = sys.argv[2]
client = Redis(host=url.hostname, port=url.port, password=url.password)
Queue(connection=client).enqueue("ninelives_job.work", job, job_id=job)
