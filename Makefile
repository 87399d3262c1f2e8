VERSION ?= $(shell git describe --tags --always --dirty 2>/dev/null || echo unknown)

# One set of flags for building, testing and linting, so that they share a cache.
export CGO_ENABLED := 0
export GOFLAGS := $(GOFLAGS) -buildvcs=false -trimpath
export PATH := $(PATH):$(CURDIR)/.tools/bin:/usr/sbin:/sbin
# The linter's cache holds absolute paths. Shared, it would hand one checkout the findings of another, past every exclusion.
export GOLANGCI_LINT_CACHE := $(CURDIR)/.tools/lint-cache
LDFLAGS := -s -w -X main.version=$(VERSION)

.PHONY: build demo test conformance bench lint clean

# bin/k3snet, bin/k3snet-daemon and bin/kubectl-k3snet.
build:
	go build -ldflags '$(LDFLAGS)' -o bin/ ./plugins/k3snet ./daemon/k3snet-daemon ./daemon/kubectl-k3snet

# Three nodes on this machine. KEEP=1 opens a shell to look around.
demo: build
	@scripts/tools.sh demo
	@go build -o bin/lab/demo ./e2e/demo
	@K3SNET_BIN='$(CURDIR)/bin' scripts/as-root.sh bin/lab/demo $(if $(KEEP),-keep)

# Every test. RUN=pattern picks some; RACE=1 adds the race detector.
test: build
	@scripts/test.sh

# The upstream tests of ClusterNetworkPolicy, on a real cluster. RUN=pattern picks some.
conformance: build
	@scripts/tools.sh lab kubernetes cluster policy
	@go build -ldflags '-s -w' -o bin/conformance/ ./e2e/conformance/...
	@go -C e2e/conformance/suite test -c -vet=off -o '$(CURDIR)/bin/conformance/suite'
	@K3SNET_BIN='$(CURDIR)/bin' scripts/as-root.sh bin/conformance/conformance -run '$(RUN)'

# k3snet, flannel and the limit, side by side. ONLY=pods,packets picks sections;
# CHART=file.svg draws a chart; QUICK=1 only tries the benchmark itself.
bench: build
	@scripts/tools.sh lab kubernetes
	@go build -ldflags '-s -w' -o bin/bench/ ./e2e/bench/...
	@K3SNET_BIN='$(CURDIR)/bin' scripts/as-root.sh bin/bench/bench $(if $(ONLY),-only '$(ONLY)') $(if $(CHART),-chart '$(CHART)') $(if $(QUICK),-quick)

lint:
	@scripts/tools.sh lint
	go build ./...
	golangci-lint run
	shellcheck .ci/run daemon/internal/dataplane/speed/fastpath/bpf/*.sh *.sh scripts/*.sh e2e/internal/lab/*.sh conf/host/*.sh

# Releases. ARCHES="amd64" builds for fewer processors, and PLUGINS="linux/amd64" the kubectl plugin for fewer systems.
ARCHES ?= amd64 arm64 arm
PLUGINS ?= linux/amd64 linux/arm64 linux/arm darwin/amd64 darwin/arm64 windows/amd64 windows/arm64
IMAGE ?= $(shell sed -n '/ image: /{s/.*"\(.*\)"/\1/p;q}' conf/k3snet.yaml)
.PHONY: release cross plugins image dist debs manifests

# dist/release: all that a user downloads. Its image has the version as its tag, so that an upgrade replaces the pods.
RELEASE_IMAGE = $(if $(filter file,$(origin IMAGE)),$(firstword $(subst :, ,$(IMAGE))):$(VERSION),$(IMAGE))
BUILD_IMAGE = go run ./tools/image -arch '$(ARCHES)' $(if $(filter-out 0,$(PUSH)),-push)
release: cross plugins
	@scripts/tools.sh chart
	@rm -rf dist/release && mkdir dist/release
	@$(BUILD_IMAGE) -name '$(RELEASE_IMAGE)' $(IMAGEFLAGS) -o dist/release/k3snet-image.tar
	@scripts/dist.sh dist/release '$(VERSION)' $(ARCHES) $(PLUGINS)
	@scripts/release.sh '$(VERSION)' '$(RELEASE_IMAGE)'

# The kubectl plugin, in dist/kubectl-OS-ARCH.
plugins:
	@set -e; for target in $(PLUGINS); do \
		echo "building the kubectl plugin for $$target"; \
		export GOOS=$${target%/*} GOARCH=$${target#*/} GOARM=7; \
		go build -ldflags '$(LDFLAGS)' -o dist/kubectl-$$GOOS-$$GOARCH/ ./daemon/kubectl-k3snet; \
		scripts/licenses.sh ./daemon/kubectl-k3snet >dist/kubectl-$$GOOS-$$GOARCH/THIRD-PARTY-LICENSES; \
	done

cross:
	@set -e; for arch in $(ARCHES); do \
		echo "building for $$arch"; \
		export GOOS=linux GOARCH=$$arch GOARM=7; \
		go build -ldflags '$(LDFLAGS)' -o dist/linux-$$arch/ ./plugins/k3snet ./daemon/k3snet-daemon; \
		scripts/licenses.sh ./plugins/k3snet ./daemon/k3snet-daemon >dist/linux-$$arch/THIRD-PARTY-LICENSES; \
	done

# dist/k3snet-image.tar. With IMAGE=REGISTRY/REPOSITORY:TAG PUSH=1 it is pushed too.
image: cross
	@$(BUILD_IMAGE) -name '$(IMAGE)' $(IMAGEFLAGS)

# An archive for install.sh per processor, and dist/SHA256SUMS.
dist: cross
	@scripts/dist.sh dist '$(VERSION)' $(ARCHES)
	@cd dist && sha256sum 'k3snet-$(VERSION)'-linux-*.tar.gz >SHA256SUMS

# Debian's packages for the image that the tests build.
debs:
	@go run ./tools/image -arch "$$(go env GOARCH)" -fetch-only $(IMAGEFLAGS)

# conf/k3snet*.yaml, from the chart.
manifests:
	@scripts/manifests.sh

clean:
	rm -rf bin dist
