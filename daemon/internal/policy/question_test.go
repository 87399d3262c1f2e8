package policy

import (
	"fmt"
	"strings"
	"testing"
)

func TestParseQuestion(t *testing.T) {
	show := func(e end) string {
		if e.addr.IsValid() {
			return e.addr.String()
		}
		return e.namespace + "/" + e.name
	}
	for _, c := range [][3]string{
		{"shop/web", "shop/db:5432", "shop/web shop/db 5432/tcp "},
		{" Shop/Web ", "10.0.0.53:53/UDP\r\n", "shop/web 10.0.0.53 53/udp "},
		{"fd00::2", "[fd00::1]:http", "fd00::2 fd00::1 any http"},
		{"::ffff:10.0.0.1", "shop/db.x:icmp", "10.0.0.1 shop/db.x icmp "},
		{"web", "shop/db:80", "NAMESPACE/NAME"},
		{"shop/../x", "shop/db:80", "NAMESPACE/NAME"},
		{"shop/web", "shop/db", "has no port"},
		{"shop/web", "fd00::1", "has no port"},
		{"shop/web", "shop/db:0", "from 1 to 65535"},
		{"shop/web", "shop/db:65536", "from 1 to 65535"},
		{"shop/web", "shop/db:80/icmp", "not tcp, udp or sctp"},
		{"10.0.0.1", "[fd00::1]:80", "different IP families"},
		{"\x1b[2J" + strings.Repeat("x", 1<<20), "shop/db:80", `"\x1b[2Jxx`},
	} {
		q, err := ParseQuestion(c[0], c[1])
		got := fmt.Sprint(show(q.from), " ", show(q.to), " ", q.port, " ", q.portName)
		if err != nil && (!strings.Contains(err.Error(), c[2]) || len(err.Error()) > 200) || err == nil && got != c[2] {
			t.Errorf("%.20q %q: got %q and %.200v, want %q", c[0], c[1], got, err, c[2])
		}
	}
}
