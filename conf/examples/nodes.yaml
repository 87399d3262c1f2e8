# For --nodes-file. Every node gets the same list.
nodes:
  - name: master1
    addresses: [10.101.1.1]
    podCIDRs: [10.201.1.0/24]
  - name: worker1
    addresses: [10.102.1.1]
    podCIDRs: [10.202.1.0/24]
