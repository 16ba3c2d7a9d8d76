# frozen_string_literal: true

# The sidekiq preset's worker and producer.

command, job = ARGV
begin
  require "bundler/setup" if ENV["BUNDLE_GEMFILE"]
  require "sidekiq"
  require "sidekiq/cli" unless command == "enqueue"
rescue StandardError, LoadError => error
  abort error.message.lines.first
end
require_relative "ninelives_job"

class NinelivesWork
  include Sidekiq::Worker

  sidekiq_retry_in { |_count, error| error.seconds if error.is_a?(NinelivesJob::TryLater) }

  def perform(job)
    NinelivesJob.work(job)
  end
end

case command
when "inspect"
  puts JSON.generate([Sidekiq::VERSION, nil, {}])
when "enqueue"
  NinelivesWork.perform_in(NinelivesJob::DELAYS.fetch(job, 0), job)
when "work"
  # Unseeded jitter in sidekiq's timers would give each trial other points.
  srand(ENV.fetch("NINELIVES_WORKER").sum)
  cli = Sidekiq::CLI.instance
  cli.parse(["--require", File.join(__dir__, "ninelives_job.rb"), "--concurrency", "1"])
  cli.run
end
