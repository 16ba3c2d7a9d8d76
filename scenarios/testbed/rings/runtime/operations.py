"""Maps each `operation` of the runtime ring to its function."""

from ninelives.scenarios.testbed.rings.runtime import application, competition, crashes, redelivery

OPERATIONS = {
    "runtime.application-execution": application.run_application_execution,
    "runtime.competing-workers": competition.run_competing_workers,
    "runtime.crash-recovery": crashes.run_worker_crash,
    "runtime.event-redelivery": redelivery.run_event_redelivery,
    "runtime.server-crash": crashes.run_server_crash,
}
