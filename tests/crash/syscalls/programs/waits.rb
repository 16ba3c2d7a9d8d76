# Runs each kind of wait that Ruby has. test_differential.py describes the argument and the output.
require "io/wait"
require "monitor"
require "socket"
require "timeout"

UNIT_SECONDS = Integer(ARGV[0]) / 1000.0
LONG_SECONDS = 6000 * UNIT_SECONDS

def read_clocks
  [Process::CLOCK_MONOTONIC, Process::CLOCK_REALTIME].map { Process.clock_gettime(_1, :nanosecond) }
end

def report_event(label, units, start)
  $stdout.syswrite("#{units} #{read_clocks.zip(start).map { _1 - _2 }.join(" ")} #{label}\n")
end

# Lets the block time out. With `wake`, it then ends a second wait with it.
def check_wait(name, wake = nil)
  start = read_clocks
  report_event("#{name}: #{yield(2 * UNIT_SECONDS).inspect}", 2, start)
  return unless wake

  start = read_clocks
  waker = Thread.new do
    sleep UNIT_SECONDS
    report_event("#{name}: waking", 1, start)
    wake.call
  end
  report_event("#{name}: #{yield(LONG_SECONDS).inspect}", 1, start)
  waker.join
end

def check_sleeps
  check_wait("sleep") { |timeout| sleep(timeout).class }
  check_wait("wall-clock deadline") do |timeout|
    deadline = Time.now + timeout
    sleep([deadline - Time.now, 0].max) while Time.now < deadline
  end
  check_wait("Timeout") do |timeout|
    Timeout.timeout(timeout) { sleep }
  rescue Timeout::Error => error
    error.class
  end
end

def check_queues
  queue = Queue.new
  check_wait("Queue", -> { queue << :item }) { |timeout| queue.pop(timeout:) }
  full_queue = SizedQueue.new(1) << :item
  check_wait("SizedQueue", -> { full_queue.pop }) { |timeout| full_queue.push(1, timeout:).class }
end

def check_locks
  queue = Queue.new
  thread = Thread.new { queue.pop }
  check_wait("Thread#join", -> { queue << :item }) { |timeout| thread.join(timeout).class }
  mutex = Mutex.new
  condition = ConditionVariable.new
  is_set = false
  set_flag = -> { mutex.synchronize { is_set = true; condition.signal } }
  check_wait("ConditionVariable", set_flag) do |timeout|
    deadline = Time.now + timeout
    mutex.synchronize do
      # A signal handler ends the wait early.
      condition.wait(mutex, [deadline - Time.now, 0].max) until is_set || Time.now >= deadline
    end
    is_set
  end
end

def check_descriptors
  reader, writer = IO.pipe
  check_wait("IO.select", -> { writer.write(".") }) do |timeout|
    IO.select([reader], nil, nil, timeout) && reader.read(1)
  end
  check_wait("wait_readable", -> { writer.write(".") }) do |timeout|
    reader.wait_readable(timeout) && reader.read(1)
  end
  listener = TCPServer.new("127.0.0.1", 0)
  client = TCPSocket.new("127.0.0.1", listener.addr[1])
  server = listener.accept
  # IO#timeout starts again after each signal handler, so that frequent signals would prevent it.
  check_wait("socket", -> { server.write(".") }) do |timeout|
    client.wait_readable(timeout) && client.read(1)
  end
end

def check_children
  check_wait("fork") { |duration| Process.wait2(fork { sleep duration })[1].exitstatus }
  check_wait("fork and exec") do |duration|
    Process.wait2(spawn("sleep", duration.to_s))[1].exitstatus
  end
  pid = spawn("sleep", (2 * LONG_SECONDS).to_s)
  waiter = Process.detach(pid)
  check_wait("child", -> { Process.kill(:KILL, pid) }) { waiter.join(_1)&.value&.termsig }
end

trap(:WINCH) {}
trap(:PIPE, "SIG_IGN")
report_event("ready", 0, read_clocks)
check_sleeps
check_queues if RUBY_VERSION >= "3.2" # The queues of Debian 12's Ruby have no timeouts.
check_locks
check_descriptors
check_children
report_event("done", 0, read_clocks)
