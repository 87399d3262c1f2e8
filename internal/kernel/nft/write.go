package nft

import (
	"errors"

	"github.com/google/nftables"
	"github.com/google/nftables/binaryutil"
	"github.com/google/nftables/userdata"
	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/internal/kernel"
)

// transaction queues changes to one table in the library.
type transaction struct {
	*nftables.Conn
	table *nftables.Table
	err   error
}

func (id TableID) inLibrary() *nftables.Table {
	return &nftables.Table{Family: nftables.TableFamily(id.Family), Name: id.Name}
}

func (tx *transaction) note(err error) { tx.err = errors.Join(tx.err, err) }

func (tx *transaction) chain(name string) *nftables.Chain {
	return &nftables.Chain{Table: tx.table, Name: name}
}

func (tx *transaction) set(name string) *nftables.Set {
	return &nftables.Set{Table: tx.table, Name: name}
}

// queue orders the changes so that nothing is used before it exists, or deleted while it is used.
func (e edit) queue(tx *transaction) {
	if e.deleteTable {
		tx.AddTable(tx.table) // so that the deletion cannot fail if someone else is quicker
		tx.DelTable(tx.table)
	}
	if e.addTable {
		tx.AddTable(tx.table)
	}
	for _, chain := range e.addChains {
		tx.addChain(chain)
	}
	for i, set := range e.addSets {
		tx.addSet(set, uint32(i+1))
	}
	// Even a chain that was missing is flushed, in case another writer has just made it.
	for _, chain := range e.writeChains {
		tx.FlushChain(tx.chain(chain.Name))
	}
	for _, chain := range e.deleteChains {
		tx.FlushChain(tx.chain(chain))
	}
	tx.changeElements(e.elements)
	for set, declared := range e.deleteSets {
		if declared.flags&(unix.NFT_SET_MAP|unix.NFT_SET_OBJECT) != 0 && declared.flags&unix.NFT_SET_CONSTANT == 0 {
			tx.FlushSet(tx.set(set)) // older kernels release what a deleted map refers to only later
		}
		tx.DelSet(tx.set(set))
	}
	for _, chain := range e.deleteChains {
		tx.DelChain(tx.chain(chain))
	}
	for _, chain := range e.writeChains {
		for _, r := range chain.Rules {
			tx.addRule(chain.Name, r)
		}
	}
}

func (tx *transaction) addChain(c Chain) {
	chain := tx.chain(c.Name)
	if c.Base != (Base{}) {
		chain.Type, chain.Policy = nftables.ChainType(c.Base.Type), new(nftables.ChainPolicyAccept)
		chain.Hooknum, chain.Priority = new(nftables.ChainHook(c.Base.Hook)), new(nftables.ChainPriority(c.Base.Priority))
		chain.Device = c.Base.Device
		if c.Base.Drops {
			chain.Policy = new(nftables.ChainPolicyDrop)
		}
	}
	tx.AddChain(chain)
}

// addSet takes a number, without which the library would use its unguarded global counter.
func (tx *transaction) addSet(s Set, number uint32) {
	set := &nftables.Set{
		Table: tx.table, ID: number, Name: s.Name, KeyType: s.Key, IsMap: s.isMap(), DataType: s.Value,
		Interval: s.Interval, Dynamic: s.Dynamic, HasTimeout: s.Timeout != 0, Timeout: s.Timeout, Size: s.Size,
	}
	if s.Key == LinkNameType || s.Key == PriorityType {
		set.KeyByteOrder = binaryutil.NativeEndian // only for nft's listing
	}
	tx.note(tx.AddSet(set, nil))
}

func (tx *transaction) addRule(chain string, r Rule) {
	rule := &nftables.Rule{Table: tx.table, Chain: tx.chain(chain), Exprs: r.Exprs}
	if r.Comment != "" {
		rule.UserData = userdata.AppendString(nil, userdata.TypeComment, r.Comment)
	}
	tx.AddRule(rule)
}

func (tx *transaction) changeElements(changes []SetChange) {
	for _, change := range changes {
		keys := make([]Element, len(change.Removed))
		for i, e := range change.Removed {
			keys[i] = Element{Key: e.Key, Last: e.Last}
		}
		for _, some := range messages(keys) {
			tx.note(tx.SetDeleteElements(tx.set(change.Set), some))
		}
		for _, some := range messages(change.Added) {
			tx.note(tx.SetAddElements(tx.set(change.Set), some))
		}
	}
}

// Item makes an item whose removal uses c. The item may outlive c's user, so if
// the socket was closed it is closed again afterwards.
func (c *Conn) Item(name string, remove func() error) kernel.Item {
	return kernel.Item{Name: name, Remove: func() error {
		if c.library == nil {
			defer c.Close()
		}
		return remove()
	}}
}

// Owned returns the table as an Item, or nothing if it does not exist.
func (c *Conn) Owned(id TableID) ([]kernel.Item, error) {
	if exists, err := c.Exists(id); !exists {
		return nil, err
	}
	remove := func() error {
		err := c.transact(id, func(tx *transaction) { tx.DelTable(tx.table) })
		if errors.Is(err, unix.ENOENT) {
			return nil
		}
		return err
	}
	return []kernel.Item{c.Item("nftables table "+id.String(), remove)}, nil
}

// Append adds rules at the end of a chain that exists, as one transaction.
func (c *Conn) Append(id TableID, chain Chain) error {
	return c.transact(id, func(tx *transaction) {
		for _, r := range chain.Rules {
			tx.addRule(chain.Name, r)
		}
	})
}

// Delete deletes some rules and then some chains, as one transaction. It serves
// tables that are not ours.
func (c *Conn) Delete(id TableID, rules []ListedRule, chains []string) error {
	return c.transact(id, func(tx *transaction) {
		for _, r := range rules {
			tx.note(tx.DelRule(&nftables.Rule{Table: tx.table, Chain: tx.chain(r.Chain), Handle: r.handle}))
		}
		for _, chain := range chains {
			tx.FlushChain(tx.chain(chain))
			tx.DelChain(tx.chain(chain))
		}
	})
}
