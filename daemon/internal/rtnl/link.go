package rtnl

import (
	"golang.org/x/sys/unix"
)

// Link is the little of a link that tells whose it is.
type Link struct {
	Index int32
	Name  string
	Alias string
	Kind  string
}

// ParseLink reads a link message.
func ParseLink(body []byte) (l Link, ok bool) {
	if len(body) < unix.SizeofIfInfomsg {
		return l, false
	}
	l.Index = int32(native.Uint32(body[4:]))
	for typ, value := range Attributes(body, unix.SizeofIfInfomsg) {
		switch typ {
		case unix.IFLA_IFNAME:
			l.Name = unix.ByteSliceToString(value)
		case unix.IFLA_IFALIAS:
			l.Alias = unix.ByteSliceToString(value)
		case unix.IFLA_LINKINFO:
			for typ, value := range Attributes(value, 0) {
				if typ == unix.IFLA_INFO_KIND {
					l.Kind = unix.ByteSliceToString(value)
				}
			}
		}
	}
	return l, true
}

// Links returns the links of one kind. The kernel does the filtering, so that
// pods coming and going rarely interrupt the dump.
func (c *Conn) Links(kind string) ([]Link, error) {
	filter := appendAttribute(nil, unix.IFLA_INFO_KIND, append([]byte(kind), 0))
	header := appendAttribute(make([]byte, unix.SizeofIfInfomsg), unix.IFLA_LINKINFO, filter)
	return collect(c, unix.RTM_GETLINK, header, ParseLink, func(l Link) bool { return l.Kind == kind })
}
