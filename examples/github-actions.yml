# Copy to .github/workflows/ninelives.yml. It expects a campaign.toml at the top of the repository,
# and ninelives among the packages of requirements.txt.
name: ninelives

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

jobs:
  campaign:
    runs-on: ubuntu-24.04
    timeout-minutes: 20 # Longer than the budget, so that a campaign that runs out still reports.
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.15"
      - name: Install the servers and the project
        run: |
          sudo apt-get update
          sudo apt-get install --yes redis-server postgresql
          pip install --requirement requirements.txt
      - name: Run the campaign
        run: ninelives run campaign.toml --budget 900 --out ninelives-results
      - name: Keep the report, junit.xml and any failing schedules
        if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v4
        with:
          name: ninelives
          path: |
            ninelives-results
            campaign-regressions
