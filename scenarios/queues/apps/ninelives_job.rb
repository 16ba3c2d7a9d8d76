# frozen_string_literal: true

require "json"
require "socket"

# Reports a job's attempts to ninelives. It uses only the standard library.
# The presets put this directory on RUBYLIB, so a job of your own can require it too.
module NinelivesJob
  URL = ENV.fetch("NINELIVES_URL")
  # In seconds, by a job's name: its delay, and the interval of the one retry that it asks for.
  DELAYS = JSON.parse(ENV.fetch("NINELIVES_DELAYS", "{}"))
  RETRIES = JSON.parse(ENV.fetch("NINELIVES_RETRIES", "{}"))

  # The job requests another attempt, no sooner than after `seconds`.
  class TryLater < StandardError
    attr_reader :seconds

    def initialize(seconds)
      super("retry in #{seconds} s")
      @seconds = seconds
    end
  end

  class << self
    # Report the block as one attempt of `job`, with a failpoint after its start.
    def attempt(job)
      append_report("start #{job}")
      UNIXSocket.open(ENV.fetch("NINELIVES_FAILPOINTS")) do |connection|
        connection.write("the middle of #{job}\n")
        connection.read(1)
      end
      begin
        result = yield
      rescue StandardError => error
        append_report(error.is_a?(TryLater) ? "retry #{job} #{error.seconds}" : "fail #{job}")
        raise
      end
      append_report("end #{job}")
      result
    end

    # The presets' job. It fails if another attempt has started in the meantime.
    def work(job)
      earlier_attempt_count = count_reports("start #{job}")
      attempt(job) do
        is_taken = count_reports("start #{job}") > earlier_attempt_count + 1
        raise "another worker has taken #{job}" if is_taken
        raise TryLater, RETRIES[job] if RETRIES[job] && earlier_attempt_count.zero?
      end
    end

    private

    def append_report(line)
      File.write(ENV.fetch("NINELIVES_REPORTS"), "#{line}\n", mode: "a")
    end

    def count_reports(line)
      directory = File.dirname(ENV.fetch("NINELIVES_REPORTS"))
      Dir.children(directory).sum do |name|
        File.readlines(File.join(directory, name), chomp: true).count(line)
      end
    end
  end
end
