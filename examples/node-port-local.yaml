# Gives each web Pod a port on its own Node. It needs nodePortLocal.enable. To see the ports:
#   kubectl get pods -l app=web -o custom-columns='POD:.metadata.name,PORTS:.metadata.annotations.nodeportlocal\.antrea\.io'
apiVersion: v1
kind: Service
metadata:
  name: web
  annotations:
    nodeportlocal.antrea.io/enabled: "true"
spec:
  selector:
    app: web
  ports:
    - {name: http, port: 80, targetPort: http}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: web
spec:
  replicas: 2
  selector:
    matchLabels:
      app: web
  template:
    metadata:
      labels:
        app: web
    spec:
      containers:
        - name: web
          image: nginx
          ports:
            - {name: http, containerPort: 80}
