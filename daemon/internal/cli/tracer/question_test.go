package tracer

import (
	"fmt"
	"strings"
	"testing"
)

func TestQuestions(t *testing.T) {
	for to, want := range map[string]string{
		"db":                  "here/db  0 ",
		" SVC/Shop/db:5432 ":  "service shop/db  5432 ",
		"pod/db:dns/udp":      "pod here/db udp 0 dns",
		"shop/db:icmp":        "shop/db icmp 0 ",
		"10.0.0.1:53/UDP":     "10.0.0.1 udp 53 ",
		"169.254.20.10:53":    "169.254.20.10  53 ",
		"fd00::1":             "fd00::1  0 ",
		"[fd00::1]":           "fd00::1  0 ",
		"[::ffff:1.2.3.4]:80": "1.2.3.4  80 ",
		"db:0":                "is not a number from 1 to 65535",
		"db:65536":            "is not a number from 1 to 65535",
		"db:":                 "is not a number from 1 to 65535",
		"db:80/sctp":          "is not tcp or udp",
		"":                    "is not a name",
		"a/b/c":               "is not a name",
		"../secrets":          "is not a name",
		"127.0.0.1:80":        "is not the address of one host",
		"224.0.0.1":           "is not the address of one host",
		"fe80::1%eth0":        "is not the address of one host",
	} {
		q, err := ParseQuestion("web", to, "here")
		got := fmt.Sprintf("%s %s %d %s", q.to.Title(), q.protocol, q.port, q.portName)
		if q.to.Address.IsValid() {
			got = q.to.Address.String() + got
		}
		if err == nil && got != want || err != nil && !strings.Contains(err.Error(), want) {
			t.Errorf("%q gives %q and %v, want %q", to, got, err, want)
		}
	}
	if _, err := ParseQuestion("svc/web", "db", "here"); err == nil {
		t.Error("a Service can send")
	}
}
