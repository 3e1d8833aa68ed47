name: pages

on:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: pages
  cancel-in-progress: false

jobs:
  build:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    env:
      LINMAT_REQUIRE_PRECOMPILE: "1"
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          # 3.14 precompiles the site. The last one is `python3`.
          python-version: |
            3.14
            3.11
      - name: Build the site, and test it in a browser
        run: make test ARGS=tests/e2e
      - uses: actions/upload-pages-artifact@v5
        with:
          path: lite/_output

  deploy:
    needs: build
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    permissions:
      pages: write
      id-token: write
    environment:
      name: github-pages
      url: ${{ steps.deployment.outputs.page_url }}
    steps:
      - id: deployment
        uses: actions/deploy-pages@v5
