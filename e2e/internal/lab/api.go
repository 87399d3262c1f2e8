package lab

import (
	"bytes"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/json"
	"encoding/pem"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	corev1 "k8s.io/api/core/v1"
)

// API is a real etcd and kube-apiserver on a host of their own. Starting one
// costs seconds, so it serves one lab after another, emptied of Nodes and
// Events, unless a lab changed anything else.
type API struct {
	*Host
	// CertFile holds the serving certificate, which is its own CA. KeyFile
	// holds its key, which also signs service account tokens.
	CertFile, KeyFile string
	Server            *Process

	etcd    *Process
	dir     string
	args    []string
	client  *http.Client
	spoiled atomic.Bool
}

// The daemon's rights, as they are shipped.
const (
	daemonRole = `{"metadata": {"name": "lab-k3snet"}, "rules": [
		{"apiGroups": [""], "resources": ["nodes"], "verbs": ["get", "list", "watch"]},
		{"apiGroups": [""], "resources": ["nodes/status"], "verbs": ["patch"]},
		{"apiGroups": [""], "resources": ["events"], "verbs": ["create", "patch"]}]}`
	daemonBinding = `{"metadata": {"name": "lab-k3snet"}, "subjects": [{"kind": "User", "name": "k3snet"}],
		"roleRef": {"kind": "ClusterRole", "name": "lab-k3snet"}}`
)

var idleAPIs struct {
	sync.Mutex
	list []*API
}

func (l *Lab) leaseAPI() {
	l.T.Helper()
	Need(l.T, "etcd")
	Need(l.T, "kube-apiserver")
	idleAPIs.Lock()
	if n := len(idleAPIs.list); n > 0 && l.Options.APIArgs == nil {
		l.API, idleAPIs.list = idleAPIs.list[n-1], idleAPIs.list[:n-1]
	}
	idleAPIs.Unlock()
	fresh := l.API == nil
	if fresh {
		a := &API{Host: &Host{Name: "api"}, args: l.Options.APIArgs}
		l.Must(a.makeNet())
		l.API = a
	}
	a := l.API
	a.Lab, a.nics = l, nil
	a.spoiled.Store(true)
	a.Plug(l.AddNetwork("control", "192.168.79.1/24", "fd00:79::1/64"), "eth0", "192.168.79.2/24", "fd00:79::2/64")
	if fresh {
		l.Must(a.writeCredentials())
		a.startEtcd()
		a.StartServer()
		a.Request("POST", "/apis/rbac.authorization.k8s.io/v1/clusterroles", daemonRole, nil)
		a.Request("POST", "/apis/rbac.authorization.k8s.io/v1/clusterrolebindings", daemonBinding, nil)
		l.Eventually("the daemon's rights are in force", func() error { return a.send("k3snet", "GET", "/api/v1/nodes", nil, nil) })
	}
	a.spoiled.Store(a.args != nil)
}

func (a *API) startEtcd() {
	a.etcd = a.start(Cmd{Args: []string{"etcd", "--data-dir", filepath.Join(a.dir, "etcd"),
		"--listen-client-urls", "http://127.0.0.1:2379", "--advertise-client-urls", "http://127.0.0.1:2379",
		"--listen-peer-urls", "http://127.0.0.1:2380"}}, a.dir)
}

// Backup copies the datastore. restore puts the copy back, and with it the
// server's history.
func (a *API) Backup() (restore func()) {
	a.spoiled.Store(true)
	data := filepath.Join(a.dir, "etcd")
	a.etcd.Signal(syscall.SIGSTOP)
	a.Lab.Must(os.CopyFS(data+".backup", os.DirFS(data)))
	a.etcd.Signal(syscall.SIGCONT)
	return func() {
		a.StopServer()
		a.etcd.Kill()
		a.Lab.Must(errors.Join(os.RemoveAll(data), os.Rename(data+".backup", data), os.Chmod(data, 0o700)))
		a.startEtcd()
		a.StartServer()
	}
}

func (a *API) release() {
	t := a.Lab.T
	if a.Server != nil && t.Failed() {
		t.Logf("kube-apiserver\n%s", tail(a.Server.Log(), 5))
	}
	if a.spoiled.Load() || t.Failed() || !a.Server.Running() || errors.Join(a.disconnect(a.nics[0]),
		a.TryRequest("DELETE", "/api/v1/nodes", nil, nil), a.TryRequest("DELETE", "/api/v1/namespaces/default/events", nil, nil)) != nil {
		a.close()
		_ = os.RemoveAll(a.dir)
		return
	}
	idleAPIs.Lock()
	defer idleAPIs.Unlock()
	idleAPIs.list = append(idleAPIs.list, a)
}

func (a *API) writeCredentials() (err error) {
	if a.dir, err = os.MkdirTemp(scratch, "api"); err != nil {
		return err
	}
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return err
	}
	template := &x509.Certificate{
		Subject:   pkix.Name{CommonName: "lab"},
		NotBefore: time.Now().Add(-time.Hour), NotAfter: time.Now().Add(24 * time.Hour),
		IsCA: true, BasicConstraintsValid: true,
		KeyUsage: x509.KeyUsageCertSign | x509.KeyUsageDigitalSignature,
		DNSNames: []string{"localhost", "kubernetes.default.svc"},
	}
	for _, ip := range []string{"127.0.0.1", "192.168.79.2", "fd00:79::2", "10.43.0.1", "fd00:43::1"} {
		template.IPAddresses = append(template.IPAddresses, net.ParseIP(ip))
	}
	cert, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	if err != nil {
		return err
	}
	keyDER, err := x509.MarshalECPrivateKey(key)
	if err != nil {
		return err
	}
	certPEM := pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: cert})
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM(certPEM)
	a.client = &http.Client{Timeout: Patience, Transport: &http.Transport{
		DialContext: a.DialContext, TLSClientConfig: &tls.Config{RootCAs: roots}, MaxIdleConnsPerHost: 16,
	}}

	// A user's token is its name: nothing outside the sandbox can connect.
	tokens := "admin,admin,admin,system:masters\n"
	for _, user := range []string{"k3snet", "nobody", "flannel", "system:kube-proxy"} {
		tokens += fmt.Sprintf("%s,%[1]s,%[1]s\n", user)
	}
	for i := 1; i <= 16; i++ {
		tokens += fmt.Sprintf("%s,%[1]s,%[1]s,system:nodes\n", fmt.Sprintf("system:node:n%d", i))
	}
	a.CertFile, a.KeyFile = filepath.Join(a.dir, "tls.crt"), filepath.Join(a.dir, "tls.key")
	return errors.Join(
		os.WriteFile(a.CertFile, certPEM, 0o644),
		os.WriteFile(a.KeyFile, pem.EncodeToMemory(&pem.Block{Type: "EC PRIVATE KEY", Bytes: keyDER}), 0o600),
		os.WriteFile(filepath.Join(a.dir, "tokens"), []byte(tokens), 0o600))
}

// StartServer starts kube-apiserver and waits until it is ready.
func (a *API) StartServer() {
	a.Lab.T.Helper()
	a.Server = a.start(Cmd{Env: []string{"GOGC=300"}, Args: slices.Concat([]string{"kube-apiserver",
		"--etcd-servers=http://127.0.0.1:2379", "--advertise-address=192.168.79.2",
		"--service-cluster-ip-range=10.43.0.0/16,fd00:43::/112",
		"--tls-cert-file=" + a.CertFile, "--tls-private-key-file=" + a.KeyFile,
		"--token-auth-file=" + filepath.Join(a.dir, "tokens"),
		"--authorization-mode=Node,RBAC", "--enable-admission-plugins=NodeRestriction",
		"--service-account-issuer=https://kubernetes.default.svc",
		"--service-account-key-file=" + a.KeyFile, "--service-account-signing-key-file=" + a.KeyFile,
		"--allow-privileged", "--kubelet-preferred-address-types=InternalIP",
	}, a.args)}, a.dir)
	a.Lab.Within(3*Patience, "the API server is ready", func() error {
		if !a.Server.Running() {
			a.Lab.T.Fatalf("kube-apiserver ended: %s", tail(a.Server.Log(), 10))
		}
		return errors.Join(a.TryRequest("GET", "/readyz", nil, nil), a.TryRequest("GET", "/api/v1/namespaces/default", nil, nil))
	})
}

// StopServer kills kube-apiserver. etcd keeps the data.
func (a *API) StopServer() { a.Server.Kill() }

// URL returns the server's address for the lab's nodes.
func (a *API) URL() string {
	return "https://" + netip.AddrPortFrom(a.IP(a.Lab.Options.Stack.Underlay()[0]), 6443).String()
}

// DaemonKubeconfig returns the path of a kubeconfig with only the shipped rights.
func (a *API) DaemonKubeconfig() string { return a.kubeconfig("k3snet") }

// Kubeconfig returns the path of one for "admin", "nobody", "flannel" (the last
// two have no rights yet), "system:kube-proxy" or "system:node:n1" to "...n16".
// The server is not used again after this lab.
func (a *API) Kubeconfig(user string) string {
	a.spoiled.Store(true)
	return a.kubeconfig(user)
}

func (a *API) kubeconfig(user string) string {
	path := filepath.Join(a.Lab.Dir, strings.ReplaceAll(user, ":", "-")+".kubeconfig")
	a.Lab.Must(writeFile(path, fmt.Appendf(nil, `apiVersion: v1
kind: Config
current-context: lab
contexts: [{name: lab, context: {cluster: lab, user: lab}}]
clusters: [{name: lab, cluster: {server: %q, certificate-authority: %q}}]
users: [{name: lab, user: {token: %q}}]
`, a.URL(), a.CertFile, user), 0o600))
	return path
}

// TryRequest sends a request as admin. The body is nil, JSON text or a value to
// marshal; that of a PATCH is a JSON merge patch. The answer is decoded into
// out, unless that is nil. A *string gets it as it came.
func (a *API) TryRequest(method, path string, body, out any) error {
	if method != "GET" && !strings.HasPrefix(path, "/api/v1/nodes") && !strings.HasPrefix(path, "/api/v1/namespaces/default/events") {
		a.spoiled.Store(true)
	}
	return a.send("admin", method, path, body, out)
}

// Request is a TryRequest that must succeed.
func (a *API) Request(method, path string, body, out any) {
	a.Lab.T.Helper()
	a.Lab.Must(a.TryRequest(method, path, body, out))
}

type strategicPatch struct{ json.RawMessage }

// PatchAs sends a strategic merge patch with a token of the caller's.
func (a *API) PatchAs(token, path, patch string) error {
	return a.send(token, "PATCH", path, strategicPatch{json.RawMessage(patch)}, nil)
}

func (a *API) send(user, method, path string, body, out any) (err error) {
	var data []byte
	if text, ok := body.(string); ok {
		data = []byte(text)
	} else if body != nil {
		if data, err = json.Marshal(body); err != nil {
			return err
		}
	}
	req, err := http.NewRequest(method, "https://127.0.0.1:6443"+path, bytes.NewReader(data))
	if err != nil {
		return err
	}
	req.Header.Set("Authorization", "Bearer "+user)
	req.Header.Set("Content-Type", "application/json")
	if _, ok := body.(strategicPatch); ok {
		req.Header.Set("Content-Type", "application/strategic-merge-patch+json")
	} else if method == "PATCH" {
		req.Header.Set("Content-Type", "application/merge-patch+json")
	}
	resp, err := a.client.Do(req)
	if err != nil {
		return err
	}
	defer func() { _ = resp.Body.Close() }()
	if data, err = io.ReadAll(resp.Body); err != nil {
		return err
	}
	if resp.StatusCode >= 300 {
		return fmt.Errorf("%s %s: %s: %s", method, path, resp.Status, data)
	}
	if text, ok := out.(*string); ok {
		*text = string(data)
		return nil
	} else if out == nil {
		return nil
	}
	return json.Unmarshal(data, out)
}

// Object returns the Node that Register creates.
func (n *Node) Object() *corev1.Node {
	o := &corev1.Node{}
	o.Name = n.Name
	for _, p := range n.PodCIDRs {
		o.Spec.PodCIDR = n.PodCIDRs[0].String()
		o.Spec.PodCIDRs = append(o.Spec.PodCIDRs, p.String())
	}
	for _, p := range n.Addrs {
		o.Status.Addresses = append(o.Status.Addresses, corev1.NodeAddress{Type: corev1.NodeInternalIP, Address: p.Addr().String()})
	}
	o.Status.Conditions = []corev1.NodeCondition{{Type: corev1.NodeReady, Status: corev1.ConditionTrue}}
	return o
}

// CreateNode creates a Node, status included.
func (a *API) CreateNode(o *corev1.Node) {
	a.Lab.T.Helper()
	a.Request("POST", "/api/v1/nodes", o, nil)
}

// GetNode returns a Node.
func (a *API) GetNode(name string) *corev1.Node {
	a.Lab.T.Helper()
	o := &corev1.Node{}
	a.Request("GET", "/api/v1/nodes/"+name, nil, o)
	return o
}

// PatchNode applies a JSON merge patch. For the status, name is "n1/status".
func (a *API) PatchNode(name string, patch any) {
	a.Lab.T.Helper()
	a.Request("PATCH", "/api/v1/nodes/"+name, patch, nil)
}

// DeleteNode deletes a Node.
func (a *API) DeleteNode(name string) {
	a.Lab.T.Helper()
	a.Request("DELETE", "/api/v1/nodes/"+name, nil, nil)
}

// Events returns those of the namespace default.
func (a *API) Events() []corev1.Event {
	a.Lab.T.Helper()
	var list corev1.EventList
	a.Request("GET", "/api/v1/namespaces/default/events", nil, &list)
	return list.Items
}
