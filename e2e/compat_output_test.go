package e2e

import (
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"
	"testing"

	"k3snet.io/k3snet/e2e/internal/lab"
)

// vocabulary is the set of names in some output, each a line of text.
type vocabulary map[string]bool

// addJSON adds each field's path and type, and its value where programs select by that.
func (v vocabulary) addJSON(path, text string) error {
	var value any
	if err := json.Unmarshal([]byte(text), &value); err != nil {
		return fmt.Errorf("%s: %w: %q", path, err, text)
	}
	v.addValue(path, value)
	return nil
}

var selectingField = regexp.MustCompile(`\.(name|path|paths\[\]|backend|mode|firewall|version)$`)

func (v vocabulary) addValue(path string, value any) {
	if value != nil {
		v[fmt.Sprintf("%s is %T", path, value)] = true
	}
	switch value := value.(type) {
	case map[string]any:
		// Which repairs have happened is a matter of chance. The metrics name them all.
		if path == "status.repairs" {
			return
		}
		for key, field := range value {
			v.addValue(path+"."+key, field)
		}
	case []any:
		for _, element := range value {
			v.addValue(path+"[]", element)
		}
	default:
		if selectingField.MatchString(path) && path != "status.version" {
			v[fmt.Sprintf("%s = %v", path, value)] = true
		}
	}
}

var versionLabel = regexp.MustCompile(`version="[^"]*"`)

// addMetrics adds each metric's type, and each series with its labels.
func (v vocabulary) addMetrics(text string) {
	for line := range strings.Lines(text) {
		if kind, ok := strings.CutPrefix(line, "# TYPE "); ok {
			v["metric "+strings.TrimSpace(kind)] = true
		} else if !strings.HasPrefix(line, "#") {
			series := line[:strings.LastIndex(line, " ")]
			v["series "+versionLabel.ReplaceAllString(series, "version")] = true
		}
	}
}

// addNode adds what a node and its daemon show at present.
func (v vocabulary) addNode(n *lab.Node) error {
	l := n.Lab
	metrics, err := n.Get("http://127.0.0.1:9477/metrics")
	if err != nil {
		return err
	}
	v.addMetrics(metrics)
	errs := []error{v.addJSON("node.json", n.ReadFile("/run/k3snet/node.json"))}
	for _, command := range [][]string{{"status"}, {"doctor"}, {"routes", l.SourceFlag()}} {
		// A fault in the report makes the exit status 1.
		got, _ := n.Command(append(command, "-o", "json")...)
		errs = append(errs, v.addJSON(command[0], got.Stdout))
	}
	object := l.API.GetNode(n.Name)
	for key, value := range object.Annotations {
		v["annotation "+key] = true
		if strings.HasPrefix(value, "{") {
			errs = append(errs, v.addJSON(key, value))
		}
	}
	for _, c := range object.Status.Conditions {
		v[fmt.Sprintf("Node condition %s %s %s", c.Type, c.Status, c.Reason)] = true
	}
	for line := range strings.Lines(n.ReadFile("/run/flannel/subnet.env")) {
		v["subnet.env "+strings.TrimSpace(line)] = true
	}
	return errors.Join(errs...)
}

func (v vocabulary) includes(want vocabulary) error {
	gone := slices.DeleteFunc(slices.Sorted(maps.Keys(want)), func(name string) bool { return v[name] })
	if len(gone) > 0 {
		return fmt.Errorf("these have gone:\n%s", strings.Join(gone, "\n"))
	}
	return nil
}

func TestOutputOfReleaseStays(t *testing.T) {
	eachRelease(t, func(t *testing.T, release *lab.Release) {
		for _, c := range versionCases {
			t.Run(c.name, func(t *testing.T) {
				t.Parallel()
				// Each version has a lab of its own, so that neither finds what the other wrote.
				var released vocabulary
				if t.Run("release", func(t *testing.T) { released = showEverything(t, c, release, nil) }) {
					t.Run("today", func(t *testing.T) { showEverything(t, c, today, released) })
				}
			})
		}
	})
}

// showEverything returns what a version shows of a node with pods and faults,
// once that includes want.
func showEverything(t *testing.T, c versionCase, version *lab.Release, want vocabulary) vocabulary {
	l := c.lab(t)
	c.install(l, version)
	n1, n2 := l.Nodes[0], l.Nodes[1]
	shown := vocabulary{}

	pod := n1.NewPod("web")
	pod.Runtime.ContainerID, pod.Runtime.CapabilityArgs = "0123456789abcdef", loaded(8080)
	l.Must(pod.Add())
	result, err := json.Marshal(pod.Result)
	l.Must(errors.Join(err, shown.addJSON("result", string(result))))

	// Many fields appear only with a fault: here a skipped peer, and a Node that has lost its range.
	l.API.CreateNode(phantom("twin", "10.42.101.0/24", n2.IP(lab.V4).String(), "backend-type", "udp"))
	waitPeer(n1, "twin", "skipped", "")
	waitPeer(n1, n2.Name, "ok", "")
	n1.WaitStatus(`"Interference"`)
	if c.fastPath {
		n1.WaitFastPath(1)
	}
	n2.Unregister()
	n2.WaitStatus(`"unready":true`)
	l.Eventually("n2 tells the plugin", func() error { return wantPodsHeld(n2) })
	status, err := n2.Status()
	l.Must(errors.Join(err, shown.addJSON("status", status), shown.addJSON("node.json", n2.ReadFile("/run/k3snet/node.json"))))
	n2.Register()
	n2.WaitReady()
	waitPeer(n1, n2.Name, "ok", "")

	l.Eventually("the node shows all that the release did", func() error { return errors.Join(shown.addNode(n1), shown.includes(want)) })
	t.Logf("%d names", len(shown))
	return shown
}

// wantPodsHeld returns nil if node.json tells the plugin to start no pod.
func wantPodsHeld(n *lab.Node) error {
	if text := n.ReadFile("/run/k3snet/node.json"); !strings.Contains(text, `"ready":false`) {
		return errors.New("node.json says " + text)
	}
	return nil
}
