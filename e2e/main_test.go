// Package e2e proves k3snet with real packets in labs made of namespaces; see docs/testing.md.
package e2e

import (
	"testing"

	"k3snet.io/k3snet/e2e/internal/lab"
)

func TestMain(m *testing.M) { lab.Main(m.Run) }
