version: "2"
linters:
  default: none
  enable: [errcheck, errorlint, govet, ineffassign, revive, staticcheck, unused]
  exclusions:
    presets: [std-error-handling]
    rules:
      # The lab keeps the released API working.
      - path: ^e2e/
        linters: [staticcheck]
        text: "SA1019: .*podnet\\."
formatters:
  enable: [gofmt]
issues:
  max-issues-per-linter: 0
  max-same-issues: 0
run:
  allow-parallel-runners: true
