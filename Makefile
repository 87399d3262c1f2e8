VERSION ?= $(shell git describe --tags --always --dirty 2>/dev/null || echo unknown)

# One set of flags for building, testing and linting, so that they share a cache.
export CGO_ENABLED := 0
export GOFLAGS := $(GOFLAGS) -buildvcs=false -trimpath
export PATH := $(PATH):$(CURDIR)/.tools/bin:/usr/sbin:/sbin
LDFLAGS := -s -w -X main.version=$(VERSION)

.PHONY: build demo test lint clean

# bin/k3snet and bin/k3snet-daemon.
build:
	go build -ldflags '$(LDFLAGS)' -o bin/ ./plugins/k3snet ./daemon/k3snet-daemon

# Three nodes on this machine. KEEP=1 opens a shell to look around.
demo: build
	@scripts/tools.sh demo
	@go build -o bin/lab/demo ./e2e/demo
	@K3SNET_BIN='$(CURDIR)/bin' scripts/as-root.sh bin/lab/demo $(if $(KEEP),-keep)

# Every test. RUN=pattern picks some; RACE=1 adds the race detector.
test: build
	@scripts/test.sh

lint:
	@scripts/tools.sh lint
	go build ./...
	golangci-lint run
	shellcheck .ci/run *.sh scripts/*.sh

clean:
	rm -rf bin dist
