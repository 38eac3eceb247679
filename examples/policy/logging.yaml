# Records who connects to the database and who is turned away. The lines are in
# /var/log/antrea/networkpolicy/np.log on the database's Node.
#
# For Kubernetes policies, annotate their Namespace instead:
#   kubectl annotate namespace shop networkpolicy.antrea.io/enable-logging=true
apiVersion: crd.antrea.io/v1beta1
kind: NetworkPolicy
metadata:
  namespace: shop
  name: audit-db
spec:
  priority: 5
  appliedTo:
    - podSelector:
        matchLabels: {app: db}
  ingress:
    - name: web
      action: Allow
      from:
        - podSelector:
            matchLabels: {app: web}
      enableLogging: true
      logLabel: db-access
    - name: everyone-else
      action: Reject
      enableLogging: true
      logLabel: db-refused
