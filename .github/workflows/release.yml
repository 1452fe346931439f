# Tests, builds and checks a release on each system. A tag also gets a draft on the releases page.
# See docs/dev/contributing.md.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

defaults:
  run:
    shell: bash

env:
  CARGO_INCREMENTAL: 0

jobs:
  build:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: ubuntu-24.04, tests: tools/with-lavapipe, build: --sources }
          - { os: windows-2025, check: --ways archive wheel comfy }
          # With no Metal adapter, the GPU's tests fail and are not skipped.
          - { os: macos-15, tests: M3_REQUIRE_WGPU=1, check: --ways archive wheel comfy }
    runs-on: ${{ matrix.os }}
    timeout-minutes: 180
    steps:
      - name: Check files out as they are stored
        run: git config --global core.autocrlf false && git config --global core.symlinks true
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
          # Cargo and pip install from this clone, and cannot fetch from a shallow one.
          fetch-depth: 0
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - if: runner.os == 'Linux'
        uses: mamba-org/setup-micromamba@v3
      - run: rustup update stable --no-self-update && rustup default stable
      - run: python -m pip install -r tools/release-requirements.txt pytest safetensors

      - name: Test
        run: ${{ matrix.tests }} cargo test --locked --no-fail-fast
      - name: Build
        run: python tools/release.py --tag "$TAG" ${{ matrix.build }}
        env:
          TAG: ${{ github.ref_type == 'tag' && github.ref_name || '' }}
      - name: Check the installs
        run: python tools/check_release.py ${{ matrix.check }}
      - name: Test the wheel
        # The tests that need Ray are left to .ci/run.
        run: |
          python -m pip install dist/*.whl
          pytest python/tests --ignore python/tests/test_ray.py --ignore python/tests/test_docs.py

      - uses: actions/upload-artifact@v7
        with:
          name: dist-${{ matrix.os }}
          path: dist
          if-no-files-found: error

  docker:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: docker build --build-arg M3_COMMIT="$GITHUB_SHA" --tag m3 .
      - run: docker run --detach --publish 127.0.0.1:8000:8000 --env M3_API_KEY=check m3 --demo
      - run: curl --fail --retry 30 --retry-delay 2 --retry-all-errors http://127.0.0.1:8000/health

  draft:
    # With the files of each system that passed. Running a failed job again adds that system's.
    if: ${{ !cancelled() && github.ref_type == 'tag' }}
    needs: build
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v8
        with:
          pattern: dist-*
          merge-multiple: true
          path: dist
      - name: Sum the files, which fails if no system passed
        run: cd dist && sha256sum -- * >SHA256SUMS
      - name: Make or update the draft
        run: |
          case $(gh release view "$GITHUB_REF_NAME" --json isDraft --jq .isDraft) in
            true) gh release upload "$GITHUB_REF_NAME" --clobber dist/* ;;
            false) echo "::error::$GITHUB_REF_NAME is published, so add the new files by hand" && exit 1 ;;
            *) gh release create "$GITHUB_REF_NAME" --draft --verify-tag dist/* ;;
          esac
        env:
          GH_REPO: ${{ github.repository }}
          GH_TOKEN: ${{ github.token }}
