version: "2"
linters:
  default: none
  enable: [errcheck, errorlint, govet, ineffassign, revive, staticcheck, unused]
  exclusions:
    presets: [std-error-handling]
formatters:
  enable: [gofmt]
issues:
  max-issues-per-linter: 0
  max-same-issues: 0
run:
  allow-parallel-runners: true
