package e2e

import (
	"encoding/json"
	"fmt"
	"os"
	"strings"
	"testing"

	"k3snet.io/k3snet/e2e/internal/lab"
)

type condition struct {
	Name, Message, Advice string
	OK                    bool
}

func waitCondition(n *lab.Node, name string) (found condition) {
	n.Lab.T.Helper()
	n.Lab.Eventually(n.Name+" reports on "+name, func() error {
		text, err := n.Status()
		if err != nil {
			return err
		}
		var status struct{ Conditions []condition }
		n.Lab.Must(json.Unmarshal([]byte(text), &status))
		for _, c := range status.Conditions {
			if c.Name == name {
				found = c
				return nil
			}
		}
		return fmt.Errorf("the status is %s", text)
	})
	return found
}

func TestUsersKeyFileIsNeverOverwritten(t *testing.T) {
	t.Parallel()
	const path, mode = "/var/lib/wireguard/wg0.conf", 0o640
	for name, around := range map[string]string{
		"wg-quick": "[Interface]\nPrivateKey = %s\nListenPort = 51820\n",
		"quoted":   `"%s"`,
		"long":     "[Interface]\nPrivateKey = %s\n" + strings.Repeat("# a remark\n", 500),
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			l := wireGuardLab(t, 2, lab.IPv4)
			n1 := l.Nodes[0]
			key := n1.GiveWireGuardKey()
			l.Must(os.Remove(n1.Path(wireGuardKeyFile)))
			text := fmt.Sprintf(around, key)
			n1.WriteFile(path, text)
			l.Must(os.Chmod(n1.Path(path), mode))
			wantUntouched := func() {
				t.Helper()
				info, err := os.Stat(n1.Path(path))
				l.Must(err)
				if now := n1.ReadFile(path); now != text || info.Mode() != mode {
					t.Fatalf("the file was changed: %d bytes of mode %v, from %d of mode %o", len(now), info.Mode(), len(text), mode)
				}
			}

			n1.Args = append(n1.Args, "--wireguard-key-file="+path)
			n1.LaunchDaemon()
			c := waitCondition(n1, "WireGuardKey")
			wantUntouched()
			if c.OK || !strings.Contains(c.Message, path) || !strings.Contains(c.Advice, "key") {
				t.Errorf("the condition must name the file and the fix: %+v", c)
			}
			waitUnready(n1, "WireGuardKey")
			status, err := n1.Status()
			l.Must(err)
			doctor, _ := n1.Command("doctor")
			if strings.Contains(fmt.Sprint(status, doctor, healthz(n1), n1.Daemon.Log()), key[4:36]) {
				t.Error("the private key is shown")
			}
			wantUntouched()

			// The peer knows only this key, so traffic proves that it is in use.
			n1.WriteFile(path, key+"\n")
			l.StartDaemons()
			l.CheckTraffic()
		})
	}
}
