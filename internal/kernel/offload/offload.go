// Package offload changes a link's offloads. It stands apart from rtnl so that
// the plugin does not link its library.
package offload

import "github.com/safchain/ethtool"

// DisableTxChecksum turns a link's transmit checksum offload off, if it is on.
func DisableTxChecksum(link string) error {
	e, err := ethtool.NewEthtool()
	if err != nil {
		return err
	}
	defer e.Close()
	const feature = "tx-checksum-ip-generic"
	if features, err := e.Features(link); err != nil || !features[feature] {
		return err
	}
	return e.Change(link, map[string]bool{feature: false})
}
