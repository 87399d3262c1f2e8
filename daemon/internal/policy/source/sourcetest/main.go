// Sourcetest runs a Source for the lab's tests, which cannot import it, and shows it over HTTP.
//
// Usage: sourcetest KUBECONFIG NODE ADDRESS
package main

import (
	"context"
	"encoding/json"
	"fmt"
	"log"
	"net/http"
	"net/netip"
	"os"
	"slices"
	"strings"
	"sync"

	"k3snet.io/k3snet/daemon/internal/kube"
	"k3snet.io/k3snet/daemon/internal/policy/source"
	"k3snet.io/k3snet/daemon/internal/policy/spec"
)

// seen is what the updates add up to.
type seen struct {
	mu   sync.Mutex
	last spec.Update
	pods map[*spec.Pod]bool
	// Each counts the updates, or the Pods, that have changed.
	policyChanges, podChanges int
}

func (s *seen) add(u spec.Update) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !slices.Equal(u.Policies, s.last.Policies) {
		s.policyChanges++
	}
	for _, c := range u.Pods {
		if c.Old != nil && !s.pods[c.Old] {
			panic("a change names a Pod that was not handed on: " + c.Old.Name)
		}
		delete(s.pods, c.Old)
		if c.New != nil {
			s.pods[c.New] = true
		}
	}
	s.last, s.podChanges = u, s.podChanges+len(u.Pods)
}

func describe(p *spec.Pod) string {
	return fmt.Sprint(p.Namespace, "/", p.Name, " ", p.Addrs, p.Labels, p.Ports)
}

// show answers with one line for each fact.
func (s *seen) show(w http.ResponseWriter, _ *http.Request) {
	s.mu.Lock()
	defer s.mu.Unlock()
	u := s.last
	lines := []string{
		fmt.Sprint("listed ", u.Listed), fmt.Sprint("have ", u.Have),
		fmt.Sprint("failing ", u.Err != nil), fmt.Sprint("refused ", kube.Refused(u.Err)),
		fmt.Sprint("changes ", s.policyChanges, s.podChanges), fmt.Sprint("error ", u.Err),
	}
	for _, p := range u.Policies {
		lines = append(lines, fmt.Sprint("policy ", p.Tier, " ", p.Name, " ", p.Problems))
	}
	for name, labels := range u.Namespaces {
		lines = append(lines, fmt.Sprint("namespace-", name, " ", labels["team"]))
	}
	for _, n := range u.Nodes {
		lines = append(lines, fmt.Sprint("node ", n.Addrs, n.Labels))
	}
	for _, p := range u.Local {
		lines = append(lines, fmt.Sprint("local ", p.Name, " ", p.Addrs))
	}
	for p := range s.pods {
		lines = append(lines, "peer "+describe(p))
	}
	slices.Sort(lines)
	_, _ = fmt.Fprint(w, strings.Join(lines, "\n"))
}

func main() {
	client, err := kube.Connect(os.Args[1], "")
	if err != nil {
		log.Fatal(err)
	}
	woken, s := make(chan struct{}, 1), &seen{pods: map[*spec.Pod]bool{}}
	src := source.New(client, os.Args[2], func() {
		select {
		case woken <- struct{}{}:
		default:
		}
	})
	go src.Run(context.Background())
	go func() {
		for range woken {
			s.add(src.Take())
		}
	}()
	answer := func(pattern string, f func(*http.Request) (any, error)) {
		http.HandleFunc(pattern, func(w http.ResponseWriter, r *http.Request) {
			v, err := f(r)
			if err != nil {
				v = err
			} else if p, ok := v.(*spec.LocalPod); ok && p != nil {
				v = p.Name + " on " + p.Node
			}
			_, _ = fmt.Fprint(w, v)
		})
	}
	http.HandleFunc("/state", s.show)
	answer("/want/{scope}", func(r *http.Request) (any, error) {
		var scope spec.Scope
		err := json.Unmarshal([]byte(r.PathValue("scope")), &scope)
		src.Want(scope)
		return "ok", err
	})
	answer("/count", func(r *http.Request) (any, error) {
		n, _, err := source.Count(r.Context(), client)
		return n, err
	})
	answer("/at/{addr}", func(r *http.Request) (any, error) {
		return src.PodAt(r.Context(), netip.MustParseAddr(r.PathValue("addr")))
	})
	answer("/pod/{namespace}/{name}", func(r *http.Request) (any, error) {
		return src.Pod(r.Context(), r.PathValue("namespace"), r.PathValue("name"))
	})
	log.Fatal(http.ListenAndServe(os.Args[3], nil))
}
