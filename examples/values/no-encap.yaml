# No tunnel, and Pods keep their addresses outside the cluster.
# The network must route each Node's Pod CIDR to that Node.
trafficEncapMode: noEncap
noSNAT: true
